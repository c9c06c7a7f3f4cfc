"""Notices that an attempt takes the place of another evaluation, and not of an earlier try."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection
from contextlib import suppress

from writer.format import paths
from writer.format.records import (
    Marker,
    Origin,
    Record,
    Start,
    encode_record,
    read_if_valid,
    read_sequence,
)
from writer.format.result import read_published
from writer.format.storage import Folder

# For each name, the first and the last step that this process opened, and their attempts then.
_seen: dict[Folder, dict[Folder, Collection[str]]] = {}
_known_as_shared: set[Folder] = set()
os.register_at_fork(after_in_child=_seen.clear)
os.register_at_fork(after_in_child=_known_as_shared.clear)


def check_other_attempts(attempt: Folder, origin: Origin, size: int | None) -> None:
    """Warns of an evaluation of another size at this step, and of another job under this name."""
    with suppress(OSError):  # it only informs
        step = attempt.parent
        beside = step.list().folders
        _check_size(step, [name for name in beside if name != attempt.name], size)
        if step.parent not in _known_as_shared:
            _check_for_another_job(step, beside, origin)


def _check_size(step: Folder, others: Collection[str], size: int | None) -> None:
    if size is None:
        return
    for other in sorted((step / name for name in others), key=lambda a: -(read_sequence(a) or 0)):
        marker = read_if_valid(other, paths.record_file(0, "marker"), Marker)
        if (
            marker is None
            or len(paths.ranks_with("marker", other.list().files)) < marker.world_size
        ):
            continue
        if marker.size in (None, size):
            return
        if (published := read_published(other)) is None or published.state != "failed":
            warnings.warn(
                f"{step.path} already has an evaluation of {marker.size:,} samples, and this one "
                f"of {size:,} will be shown in its place. If it is of other data, give it a name "
                "or step of its own, as with the Trainer's metric_key_prefix='test'.",
                stacklevel=4,
            )
            return


def _check_for_another_job(step: Folder, beside: Collection[str], origin: Origin) -> None:
    """Leaves a record if another job has written at one of our steps while we still run.

    A restarted job does not, since it begins once the earlier one has ended.
    """
    name = step.parent
    seen = _seen.get(name, {})
    for earlier, then in seen.items():
        for new in set(beside if earlier == step else earlier.list().folders).difference(then):
            start = read_if_valid(earlier / new, paths.record_file(0, "start"), Start)
            if start and not origin.is_of_job(start.origin):
                _known_as_shared.add(name)
                name.create(paths.shared_file(origin.process), encode_record(Record()))
                warnings.warn(
                    f"Another job is writing to {name.path} too, and each replaces the other's "
                    "results. Give each job a root or name of its own.",
                    stacklevel=4,
                )
                return
    # A job that lags behind this one comes to its first step before its last.
    first = next(iter(seen), step)
    _seen[name] = {first: seen.get(first, beside), step: beside}
