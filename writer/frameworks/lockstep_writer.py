"""What Lightning and Transformers share to resume an evaluation: a Writer, and what is left for it.

Their ranks always go in lockstep, since nothing tells whether a step has collectives.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from writer import arguments
from writer.api import Writer
from writer.errors import InputError
from writer.format.storage import PathLike
from writer.format.tasks import DeclaredTask
from writer.frameworks.broadcast import Replicas
from writer.frameworks.key import explain_reuse
from writer.loader.chosen import Chosen, Sampling
from writer.loader.copies import with_changes
from writer.resume.worker import Worker
from writer.sidecar.metrics import JobMetrics


class LockstepWriter(Writer):
    """A resumable Writer that opens before the first batch. `left` loads this rank's share.

    `key` names the model, and is added to `resume` and `reuse`. Every rank must open it, and log
    each of its batches.
    """

    def __init__(
        self,
        root: PathLike,
        loader: Any,
        sampling: Sampling,
        replicas: Replicas,
        key: Mapping[str, Any],
        **options: Any,
    ) -> None:
        for name in (name for name in ("resume", "reuse") if options.get(name) is not None):
            options[name] = {"resume": arguments.resume_key(name, options[name]), **key}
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
            self._gate, self._gather = self._member.gate, replicas.gather
            self.flush = self._member.flusher.flush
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
