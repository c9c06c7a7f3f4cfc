"""Opens the Writers of Lightning and of the Trainer, from the options that the user gave once."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from writer import arguments
from writer.api import FrameworkWriter, Writer
from writer.errors import InputError
from writer.format.result_text import group_notes
from writer.format.tasks import DeclaredTask, check_declared
from writer.frameworks.broadcast import Replicas
from writer.frameworks.key import explain_reuse
from writer.loader.chosen import Chosen, Sampling
from writer.loader.copies import with_changes
from writer.resume.worker import Worker
from writer.sidecar.metrics import JobMetrics
from writer.storage.folder import PathLike


class Writers:
    """Checks the `options` of a Writer at once, and opens one with them for each evaluation.

    `latest` has the last Writer of each name. Raises `InputError`.
    """

    def __init__(self, root: PathLike, *, model: Any, wait: bool, **options: Any) -> None:
        if not isinstance(model, bool):
            raise InputError(
                f"model= is True or False here, but got a {type(model).__name__}. The trainer's "
                "own model is compared across ranks, unless you pass model=False."
            )
        self._root, self.options, self.compares, self.wait = root, options, model, wait
        self.task, self.resumes = options.get("task"), options.get("resume") is not None
        check_declared(self.task)
        arguments.json_copy(options.get("meta"))
        arguments.recheck_columns(options.get("recheck", True))
        unwanted = {name: options.get(name) for name in ("attempt", "ranks")}
        arguments.check_resume(options.get("resume"), options.get("commit_seconds", 0), **unwanted)
        self._keys = {
            name: arguments.resume_key(name, value)
            for name in ("resume", "reuse")
            if (value := options.pop(name, None)) is not None
        }
        if "reuse" in self._keys and self._keys.get("resume") in (None, self._keys["reuse"]):
            raise InputError("reuse= needs resume=, with a new value for this evaluation.")
        self.flags = arguments.sidecar_flags(options["aggregate"])
        metrics = options.pop("metrics", None)  # a lambda would keep `ddp_spawn` from pickling us
        self.metrics = JobMetrics.of(metrics, has_aggregator=self.flags is not None)
        self.latest: dict[str, Writer] = {}

    def open(self, name: str, replicas: Replicas, **given: Any) -> Writer:
        """Opens an evaluation that does not resume."""
        self.latest[name] = FrameworkWriter(self._root, **self._joined(name, replicas, given))
        return self.latest[name]

    def resume(
        self,
        name: str,
        replicas: Replicas,
        key: Mapping[str, Any],
        loader: Any,
        sampling: Sampling,
        **given: Any,
    ) -> LockstepWriter:
        """Opens a resumable evaluation. `key` names the model, and is added to `resume=`."""
        given |= {option: {"resume": value, **key} for option, value in self._keys.items()}
        if self.wait and not replicas.is_rank_zero:  # otherwise the last rank to finish starts it
            given["aggregate"] = False
        options = self._joined(name, replicas, given)
        self.latest[name] = writer = LockstepWriter(self._root, loader, sampling, replicas, options)
        return writer

    def _joined(self, name: str, replicas: Replicas, given: dict[str, Any]) -> dict[str, Any]:
        model = replicas.module if replicas.has_same_parameters else None
        return {**self.options, "name": name, "model": model, **given}


def warn_of_nulls(notes: dict[str, str]) -> None:
    """Says why these metrics have no value, once for each reason."""
    for names, note in group_notes(notes).items():
        warnings.warn(f"{names}: {note}", stacklevel=1)


class LockstepWriter(Writer):
    """A resumable Writer that opens before the first batch. `left` loads this rank's share.

    Every rank must open it, and log each of its batches. The ranks always go in lockstep, since
    nothing tells whether a step has collectives.
    """

    def __init__(
        self,
        root: PathLike,
        loader: Any,
        sampling: Sampling,
        replicas: Replicas,
        options: Mapping[str, Any],
    ) -> None:
        place = {"rank": sampling.rank, "world_size": sampling.world_size}
        try:
            super().__init__(root, **{**place, **options})
        except InputError as error:
            reuses = options.get("reuse") and hasattr(self, "_folder")
            raise (
                reuses and explain_reuse(self._folder.parent, options["reuse"])
            ) or error from None
        assert isinstance(self._member, Worker | None)
        try:
            # It cannot stall: it holds no claims, and may be waiting for an earlier dataloader.
            batches = list(
                self.remaining(
                    sampling.keys,
                    batch_size=sampling.batch_size,
                    batches=sampling.batches,
                    lockstep=True,
                    stall_seconds=math.inf,
                )
            )
            assert self._member
            self._member.knows_weights = "weights" in options["resume"]
            self._gate, self._gather = self._member.gate, replicas.gather
            copies = takewhile(lambda batch: self._gate.is_copy(batch[0]), batches)
            self._batches_to_check = min(self._gather(len([*copies])))  # one may be a filler
        except BaseException as error:
            self.abort(error)
            raise
        self.left = with_changes(loader, Chosen(batches, loader.batch_sampler is not None))

    def declare(self, task: DeclaredTask, metrics: JobMetrics) -> None:
        """Sets what only the first batch tells. Call it before logging that batch."""
        self._task, self._aggregator.metrics = task, metrics
        self._named[:] = metrics.texts_for_markers()  # the commits are written from this very list

    def log(self, index: Any, **columns: Any) -> None:
        """If any rank's check finds a change, all raise `InputError` at the check's last batch.

        A rank that stopped alone would leave the others adding rows, or waiting in a collective.
        """
        if not self._batches_to_check:
            return super().log(index, **columns)
        self._batches_to_check -= 1
        try:
            super().log(index, **columns)
            if not self._batches_to_check:
                self._gate.decide()
        except InputError as error:
            if error is not self._gate.refusal:
                raise
        if not self._batches_to_check:
            self._gate.refusal = next(filter(None, self._gather(self._gate.refusal)), None)
            self._gate.raise_if_refused()
        return None
