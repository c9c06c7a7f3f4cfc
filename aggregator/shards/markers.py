"""Reads an attempt's markers, and holds them to each other."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from aggregator.parallel import map_in_threads
from aggregator.shards.evaluation import Evaluation, TransientFailure, is_transient
from aggregator.shards.marker_limits import exceeded_limit
from aggregator.shards.tensor_parts import find_teams
from writer.errors import EvaluationFailed
from writer.format import column_types, paths
from writer.format.messages import name_ranks
from writer.format.progress import read_progress
from writer.format.records import Layout, Marker, Start, read_if_valid, read_record
from writer.format.result import identity_of
from writer.format.storage import Folder

_SAME_CODE = "Every rank must open its Writer with the same arguments and log the same columns."


class Unfinished(Exception):
    """Some rank has not committed, and still may."""

    def __init__(self, explanation: str, world_size: int | None) -> None:
        super().__init__(explanation)
        self.world_size = world_size


def may_be_settled(folder: Folder, files: Sequence[str]) -> bool:
    """False where ranks are plainly still at work. It reads one record, whatever their number."""
    if paths.ranks_with("abort", files) or paths.ranks_with("conflict", files):
        return True
    committed = paths.ranks_with("marker", files)
    if not committed:
        return False
    first = read_if_valid(folder, paths.record_file(committed[0], "marker"), Start)
    everyone_seen = set(committed) >= set(paths.ranks_with("start", files))
    return first is None or len(committed) >= first.world_size or everyone_seen


def open_evaluation(
    folder: Folder, files: Sequence[str], *, missing_as_empty: bool = False
) -> Evaluation:
    """Raises `Unfinished`, or `EvaluationFailed` unless the markers describe one whole job."""
    if claimed_twice := paths.ranks_with("conflict", files):
        raise EvaluationFailed(
            f"A second process claimed {name_ranks(claimed_twice)}, so two jobs may have "
            "written here. Give each process its own rank, and each rerun a new attempt=."
        )
    committed = paths.ranks_with("marker", files)
    markers = list(map_in_threads(partial(_read_marker, folder), committed))
    starts = [*markers, *_read_other_starts(folder, files, set(committed))]
    _require_same("the world size", starts, lambda start: start.world_size)
    if markers and missing_as_empty:
        found, empty = (
            {one.rank: one for one in markers},
            replace(markers[0], layout=None, shards=[]),
        )
        markers = [found.get(rank) or replace(empty, rank=rank) for rank in range(empty.world_size)]
    if not markers or len(markers) < markers[0].world_size:
        progress = read_progress(folder, files)
        if why := progress.explain_abort():
            raise EvaluationFailed(why)
        raise Unfinished(progress.explain_wait(), progress.world_size)
    _require_same("size=", markers, lambda marker: marker.size)
    # Only what docs/format.md lists, so that a later release computes the same digest.
    lines = (" ".join([m.nonce, *(shard.crc32 for shard in m.shards)]) + "\n" for m in markers)
    digest = hashlib.sha256("".join(lines).encode()).hexdigest()[:32]
    return Evaluation(folder, markers, _merge_layouts(markers), digest, find_teams(markers))


def _read_marker(folder: Folder, rank: int) -> Marker:
    file = paths.record_file(rank, "marker")
    try:
        marker = read_record(folder, file, Marker)
    except OSError as error:
        kind = TransientFailure if is_transient(error) else EvaluationFailed
        raise kind(f"Cannot read the marker of rank {rank}: {error}.") from error
    own_shards = [paths.shard_file(rank, marker.nonce, n) for n in range(len(marker.shards))]
    if (
        (marker.name, marker.step, marker.attempt) != identity_of(folder)
        or not rank == marker.rank < marker.world_size
        or [shard.file for shard in marker.shards] != own_shards
        or (marker.layout is None) != (not marker.shards)
    ):
        raise EvaluationFailed(
            f"{folder.path_of(file)} does not belong there: it was written for rank {marker.rank} "
            f"of {marker.name}/{marker.step}/{marker.attempt}. Move or copy whole roots only."
        )
    if excess := exceeded_limit(marker):
        raise EvaluationFailed(f"{folder.path_of(file)} declares {excess}, which is refused.")
    return marker


def _read_other_starts(folder: Folder, files: Sequence[str], committed: set[int]) -> list[Start]:
    ranks = [rank for rank in paths.ranks_with("start", files) if rank not in committed]
    starts = (read_if_valid(folder, paths.record_file(rank, "start"), Start) for rank in ranks)
    return [start for start in starts if start]


def _require_same(what: str, records: Sequence[Start], read: Callable[[Any], object]) -> None:
    for record in records[1:]:
        if read(record) != read(records[0]):
            raise EvaluationFailed(
                f"Ranks disagree on {what}: rank {records[0].rank} has {read(records[0])} and "
                f"rank {record.rank} has {read(record)}. {_SAME_CODE}"
            )


def _merge_layouts(markers: Sequence[Marker]) -> Layout:
    layouts = {marker.rank: marker.layout for marker in markers if marker.layout}
    if not layouts:
        return Layout("int64", {}, {}, {}, {})
    logged = [marker for marker in markers if marker.layout]
    _require_same("the columns", logged, lambda m: sorted(m.layout.columns))
    _require_same("the Mean and Sum columns", logged, lambda m: m.layout.batch_values)
    _require_same("the type of the index", logged, lambda m: m.layout.index)
    _require_same(
        "the sliced columns", logged, lambda m: m.layout.slicing and m.layout.slicing.axes
    )
    first = layouts[logged[0].rank]
    columns = dict(first.columns)
    for rank, layout in layouts.items():
        for name, column_type in layout.columns.items():
            try:
                columns[name] = column_types.unify_column(name, columns[name], column_type)
            except column_types.TypeConflict as conflict:
                raise EvaluationFailed(
                    f"Ranks disagree on the type of column {name!r}: rank {logged[0].rank} and "
                    f"rank {rank} logged {conflict}. {_SAME_CODE}"
                ) from None
    # A rank that has seen only empty lists knows neither the classes nor the task.
    with_classes = [marker for marker in logged if layouts[marker.rank].classes]
    with_tasks = [marker for marker in logged if _knows_its_task(layouts[marker.rank])]
    _require_same("the number of classes", with_classes, lambda m: m.layout.classes)
    _require_same("the task", with_tasks, lambda m: m.layout.tasks)
    classes = layouts[with_classes[0].rank].classes if with_classes else {}
    tasks = layouts[with_tasks[0].rank].tasks if with_tasks else {}
    return Layout(first.index, columns, first.batch_values, classes, tasks, first.slicing)


def _knows_its_task(layout: Layout) -> bool:
    return bool(layout.tasks) or not any(map(column_types.is_undecided, layout.columns.values()))
