"""A resumable job whose values differ from worker to worker, and the checks of how it ended."""

import gc
import importlib
import json
import logging
import math
import os
import sys
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq

from aggregator import aggregate
from tests.faults.forks import fork, must
from tests.faults.spilling import SPILLING
from writer import Writer
from writer.format import paths
from writer.format.resumable import workers
from writer.resume import commits

GONE_AFTER_SECONDS = 0.2
AT_ONCE = 6
CHECKED_SAMPLES = 8


def prepare_for_forks(folder):
    """Shortens the heartbeats, has shards merged and deleted at once, and imports for the forks."""

    def list_imports():
        (job := Job(folder / "warm", 2, 2)).work(0, 1)
        aggregate(job.root)
        job.published()
        (job.folder / paths.METRICS).unlink()
        aggregate(job.root, memory=SPILLING)
        (folder / "imports").write_text(" ".join(sys.modules))

    must(list_imports)
    for name in (folder / "imports").read_text().split():
        if name not in sys.modules:
            importlib.import_module(name)
    workers.HEARTBEAT_SECONDS, workers.GONE_AFTER_SECONDS = 0.05, GONE_AFTER_SECONDS
    commits.MERGED_AT_ONCE, commits.KEEP_MERGED_SECONDS = 2, 0
    warnings.filterwarnings("ignore", "Trying id")
    logging.getLogger("gatherless").setLevel(logging.ERROR)
    gc.freeze()


def run_several(function, cases, at_once=AT_ONCE):
    """Runs each case in a fork, a few at once since they mostly sleep, and adds up their counts."""
    total, failed, running = Counter(), [], {}

    def collect():
        pid, status = os.wait()
        case, pipe = running.pop(pid)
        if status:
            failed.append(case)
        else:
            total.update(json.loads(os.read(pipe, 4096)))
        os.close(pipe)

    def report(case, pipe):
        os.write(pipe, json.dumps(function(case)).encode())

    for case in cases:
        if len(running) >= at_once:
            collect()
        reading, writing = os.pipe()
        running[fork(report, case, writing)] = case, reading
        os.close(writing)
    while running:
        collect()
    assert not failed, f"These failed: {failed}"
    return total


@dataclass(frozen=True)
class Job:
    root: Path
    size: int
    draws: int | None = None
    key: int = 0
    reuses: bool = False  # under another value, it begins with the samples of `key`

    @property
    def resume(self):
        return f"{self.key} again" if self.reuses else self.key

    @property
    def folder(self):
        return self.root / "eval/0" / paths.resumable_attempt(self.resume)

    @property
    def is_sealed(self):
        return (self.folder / paths.SEAL).exists()

    def value(self, sample, draw, who):
        """Says who made the row, as sampled text would, and for which key."""
        return self.key * 10**6 + sample * 1000 + draw * 100 + math.sqrt(who)

    def work(self, who, batch_size, *, commit_seconds=30, after_batch=lambda *_: None, **options):
        """Does what is left as the worker `who`, and returns the closed Writer."""
        terms = {"size": self.size, "draws": self.draws, "resume": self.resume}
        terms |= {"reuse": self.key if self.reuses else None, "recheck": ["square"]}
        with Writer(
            self.root, metrics="mean:value", commit_seconds=commit_seconds, **terms
        ) as writer:
            done, count = set(writer.done), 0
            for ids in writer.remaining(range(self.size), batch_size=batch_size, **options):
                if (count := count + len(ids)) > CHECKED_SAMPLES:
                    assert not done & set(ids), f"{ids} were durable when worker {who} opened"
                for draw in range(self.draws or 1):  # apart, so that a kill falls between draws
                    columns = {"draw": [draw] * len(ids)} if self.draws else {}
                    values = [self.value(sample, draw, who) for sample in ids]
                    columns |= {"who": [who] * len(ids), "square": [one * one for one in ids]}
                    writer.log(ids, value=values, **columns)
                    after_batch(writer, ids, draw)
        return writer

    def published(self):
        """The numbers and the rows, once both are there. Each sample must be in them once."""
        record = json.loads((self.folder / paths.METRICS).read_text())
        assert (record["state"], record["coverage"]) == ("complete", "verified"), record
        rows = pq.ParquetFile(self.folder / paths.PREDICTIONS).read(use_threads=False).to_pylist()
        keys = [(row["index"], row.get("draw", 0)) for row in rows]
        assert keys == [(n, draw) for n in range(self.size) for draw in range(self.draws or 1)]
        values = [row["value"] for row in rows]
        assert values == [self.value(*key, row["who"]) for key, row in zip(keys, rows, strict=True)]
        assert len({(row["index"], row["who"]) for row in rows}) == self.size, "draws were mixed"
        mean = math.fsum(values) / len(values)
        assert math.isclose(record["metrics"]["mean:value"], mean, rel_tol=1e-13), (record, mean)
        assert record["samples"] == self.size, record
        return {name: record[name] for name in ("metrics", "workers", "redone")}, rows

    @property
    def has_predictions(self):
        file = self.folder / paths.METRICS
        return file.exists() and isinstance(json.loads(file.read_text())["predictions_file"], dict)


def score_afresh(jobs, expected):
    """Removes the results, and checks that the files that are there now give the same ones."""
    for job in jobs:
        assert not list(job.folder.rglob("*.void.json")), "a sound shard was declared damaged"
        for file in (paths.METRICS, paths.PREDICTIONS):
            (job.folder / file).unlink()
        aggregate(job.folder)
    assert [job.published() for job in jobs] == expected, "a published result has changed"
