"""Writes scalars to `DIR/<run>/<name>`, where TensorBoard finds them."""

from __future__ import annotations

import math
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from itertools import groupby
from pathlib import Path

from aggregator.sinks.base import Delivery, Sink, digest
from writer.errors import InputError
from writer.format import paths
from writer.storage.folder import Folder

_OWNER = ".gatherless-root"


class TensorBoard(Sink):
    """Writes each result's numbers to TensorBoard's event files."""

    name, metavar = "tensorboard", "DIR"
    help = "Write each result to this TensorBoard log directory."
    batch_size = 1000  # a rerun may take that many steps back at once

    def __init__(self, target: str) -> None:
        super().__init__(target)
        if "://" in target or os.path.isfile(target):
            raise InputError(f"--tensorboard {target!r} is not a directory. Give a local one.")
        self.target = os.path.abspath(os.path.expanduser(target))
        self._logs: dict[Path, _Log] = {}

    def prepare(self) -> None:
        import_module("tensorboard.backend.event_processing.event_accumulator")

    def send(self, deliveries: Sequence[Delivery]) -> None:
        for name, of_name in groupby(deliveries, lambda delivery: delivery.result.name):
            folder = self._run_folder(deliveries[0]) / paths.to_folder_name(name)
            # Put back only on success: nothing after a half-written event could be read.
            log = self._logs.pop(folder, None)
            if log is None or not log.file.exists():
                log = _Log(folder)
            log.write_from(min([log.change(delivery) for delivery in of_name]))
            self._logs[folder] = log

    def _run_folder(self, delivery: Delivery) -> Path:
        """The folder for this root's events.

        The first root of a name gets that name. Another must not replace its curves.
        """
        plain, root = Path(self.target, delivery.result.run), digest(delivery.root.path)
        with suppress(FileExistsError):
            if not (plain / _OWNER).exists():
                Folder.at(plain).create(_OWNER, root.encode())
        ours = (plain / _OWNER).read_text() == root
        return plain if ours else plain.with_name(f"{plain.name}-{root[:8]}")


class _Log:
    """A new event file, and the scalars that its folder shows so far."""

    def __init__(self, folder: Path) -> None:
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        folder.mkdir(parents=True, exist_ok=True)
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self.file = folder / f"events.out.tfevents.{seconds}.{nanoseconds:09d}.gatherless"
        self._numbers: dict[int, dict[str, float]] = defaultdict(dict)
        self._times: dict[int, float] = {}
        earlier = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
        for tag in earlier.Tags()["scalars"]:
            for point in earlier.Scalars(tag):
                self._numbers[point.step][tag] = point.value
                self._times[point.step] = point.wall_time
        self._highest_written = max(self._numbers, default=-math.inf)

    def change(self, delivery: Delivery) -> int:
        """Sets or drops one step's numbers. Returns the step from which to write again."""
        step = delivery.result.step
        earlier = (known for known in self._numbers if known < step)
        # TensorBoard drops a point only when it meets one at the same step or before.
        if (
            delivery.result.state == "superseded"
            and (before := max(earlier, default=None)) is not None
        ):
            self._numbers.pop(step, None)
            return before
        self._numbers[step].update(delivery.numbers)
        self._times[step] = time.time()
        return step

    def write_from(self, step: int) -> None:
        """Appends the numbers of this step and the later ones.

        TensorBoard takes an earlier step for a restart and drops the later ones, so those are
        written again.
        """
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.record_writer import RecordWriter

        now = time.time()
        events = [] if self.file.exists() else [Event(wall_time=now, file_version="brain.Event:2")]
        if step <= self._highest_written:
            # Its Python loaders drop them only when told, and one of them ignores a first telling.
            restart = SessionLog(status=SessionLog.START)
            events += [Event(wall_time=now, step=step, session_log=restart)] * 2
        self._highest_written = max(self._numbers)
        for at in sorted(known for known in self._numbers if known >= step):
            values = [Summary.Value(tag=k, simple_value=v) for k, v in self._numbers[at].items()]
            events.append(Event(wall_time=self._times[at], step=at, summary=Summary(value=values)))
        # Its EventFileWriter writes in a thread, and so cannot say when an event is stored.
        with self.file.open("ab") as stream:
            for event in events:
                RecordWriter(stream).write(event.SerializeToString())
            stream.flush()
            os.fsync(stream.fileno())
