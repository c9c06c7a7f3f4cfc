"""Decides what becomes of an attempt when a second process claims one of its ranks.

The second process's peers may have filled ranks that the first job left empty, which is a mix.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from writer.format import paths
from writer.format.meta import identifying
from writer.format.progress import read_progress
from writer.format.records import Marker, Start, encode_record, read_if_valid
from writer.format.storage import Folder

_IMPORTED_AT = time.time()


def record_second_claim(attempt: Folder, claim: Start, meta: Any, *, id_was_given: bool) -> None:
    """Withdraws the attempt, unless it seems to have been finished without `claim`'s job."""
    with suppress(OSError):
        if kind := _verdict(attempt, claim, meta, id_was_given):
            attempt.create(paths.record_file(claim.rank, kind), encode_record(claim))


def _verdict(
    attempt: Folder, claim: Start, meta: Any, id_was_given: bool
) -> paths.RecordKind | None:
    files = attempt.list().files
    if not read_progress(attempt, files).all_committed:
        return "conflict"
    committed = paths.ranks_with("marker", files)
    read = (read_if_valid(attempt, paths.record_file(rank, "marker"), Marker) for rank in committed)
    markers = {marker.rank: marker for marker in read if marker}
    holder = markers.pop(claim.rank, None)
    if holder is None:
        return "refused" if id_was_given else "conflict"
    others = list(markers.values())
    ours, held = _traits(claim, meta), _traits(holder, holder.meta)
    theirs = [_traits(other, other.meta) for other in others]
    telling = [key for key in ours if key in held and ours[key] != held[key]]
    if any(one.get(key) == ours[key] for key in telling for one in theirs):
        return "conflict"
    # Ranks may open between different collectives, so those never show that jobs differ.
    if any(all(one.get(k) == held[k] for one in theirs) for k in telling if k[0] != "collectives"):
        return None
    if holder.world_size == 1:
        return None
    if not id_was_given or _some_opened_beside_us(holder, others):
        return "conflict"
    return "refused"  # far likelier than a mix is an earlier run's good result


def _traits(start: Start, meta: Any) -> dict[tuple[str, str], object]:
    """What the ranks of one evaluation have in common."""
    traits: dict[tuple[str, str], object] = {
        ("meta", key): value for key, value in identifying(meta, start.host).items()
    }
    if origin := start.origin:
        if origin.program:
            traits["program", ""] = origin.program
        traits.update({("launch", kind): value for kind, value in origin.launch.items()})
        for group, (count, _) in origin.collectives.items():
            traits["collectives", f"{origin.launch} {group}"] = count
    return traits


def _some_opened_beside_us(holder: Marker, others: Sequence[Marker]) -> bool:
    """Tells whether `holder` was done before this process began, and another rank opened since."""
    began, now = _process_start_time(), time.time()
    opened = (other.written_at - other.seconds.get("wall", 0) for other in others)
    return holder.written_at < began and any(began <= at <= now for at in opened)


def _process_start_time() -> float:
    with suppress(OSError, ValueError, IndexError, AttributeError), open("/proc/self/stat") as stat:
        if ticks := int(stat.read().rpartition(")")[2].split()[19]):
            age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
            return time.time() - age
    return _IMPORTED_AT
