"""Launches whose ranks take turns in this process. Their Writers and files are real."""

import os
import secrets
from collections import Counter, defaultdict
from contextlib import contextmanager
from unittest import mock

from writer import Writer
from writer.identity import opens


class Launch:
    """One start of a job. Each rank has its own memory of what it has opened."""

    def __init__(self, world_size=1, token=None):
        self.world_size, self.token = world_size, token or secrets.token_hex(6)
        self._counts = defaultdict(Counter)

    @contextmanager
    def as_rank(self, rank):
        place = {"RANK": str(rank), "WORLD_SIZE": str(self.world_size)}
        with (
            mock.patch.dict(os.environ, place),
            mock.patch.multiple(
                opens,
                _counts=self._counts[rank],
                _process=self.token,
                job_token=lambda: self.token,
                job_token_if_any=lambda: self.token,
            ),
        ):
            yield

    def open(self, root, rank=0, **options):
        with self.as_rank(rank):
            return Writer(root, **{"size": 100, **options})

    def evaluate(self, root, right, ranks=None, **options):
        """Writes an evaluation of 100 samples, of which so many are `right`."""
        for rank in range(self.world_size) if ranks is None else ranks:
            with self.open(root, rank, **options) as writer:
                ids = range(rank, 100, self.world_size)
                writer.log(ids, pred=[int(one < right) for one in ids], target=[1] * len(ids))
        return writer

    def train(self, root, curve, **options):
        """`curve` has how many are right at each step: as a dict, or as a list from step 0."""
        for step, right in curve.items() if isinstance(curve, dict) else enumerate(curve):
            self.evaluate(root, right, step=step, **options)
        return self


def curve_of(results):
    """How many are right at each step, among results that are complete."""
    return {r.step: round(100 * r.metrics["accuracy"]) for r in results if r.state == "complete"}


def steps_with_samples(root):
    return sorted({int(file.parts[-3]) for file in root.rglob("rank-*.parquet")})
