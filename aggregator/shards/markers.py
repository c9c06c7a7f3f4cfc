"""Reads an attempt's markers, and holds them to each other."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TypeVar

from aggregator.parallel import map_in_threads
from aggregator.shards.evaluation import Evaluation
from aggregator.shards.marker_limits import exceeded_limit
from aggregator.shards.mixing import notes_on_meta, require_one_launch, require_one_model
from aggregator.shards.segment import Segment
from aggregator.shards.shard_file import TransientFailure, is_transient
from aggregator.shards.tensor_parts import find_teams
from writer.errors import EvaluationFailed
from writer.format import paths
from writer.format.layouts import merge_layouts, require_same
from writer.format.progress import explain_withdrawal, read_progress
from writer.format.records import Marker, Start, read_if_valid, read_record
from writer.format.result import digest_of, identity_of
from writer.storage.folder import Folder

StartT = TypeVar("StartT", bound=Start)


class Unfinished(Exception):
    """Some rank has not committed, and still may."""

    def __init__(self, explanation: str, world_size: int | None) -> None:
        super().__init__(explanation)
        self.world_size = world_size


class Withdrawn(EvaluationFailed):
    """A rank was claimed or opened twice, so any result that was published no longer counts."""


def open_from_markers(
    folder: Folder, files: Sequence[str], *, allow_missing: bool = False
) -> Evaluation:
    """Reads the markers as an evaluation. With `allow_missing`, some ranks may have none.

    Raises `Unfinished`, or `EvaluationFailed` unless the markers describe one job.
    """
    if why := explain_withdrawal(files):
        raise Withdrawn(why)
    committed = paths.ranks_with("marker", files)
    markers = list(map_in_threads(partial(_read_marker, folder), committed))
    starts = [*markers, *_read_other_starts(folder, files, set(committed))]
    require_same("the world size", _by_rank(starts), lambda start: start.world_size)
    if not markers or (len(markers) < markers[0].world_size and not allow_missing):
        progress = read_progress(folder, files)
        if why := progress.explain_abort():
            raise EvaluationFailed(why)
        raise Unfinished(progress.explain_wait(folder), progress.world_size)
    require_one_launch(markers)
    weights = require_one_model(markers)
    require_same("size=", _by_rank(markers), lambda marker: marker.size)
    require_same("draws=", _by_rank(markers), lambda marker: marker.draws)
    segments = [Segment.of_marker(marker) for marker in markers]
    layout = merge_layouts(
        {name: one.layout for name, one in _by_rank(markers).items() if one.layout}
    )
    find_teams(segments)  # so that `status` reports a missing part too
    return Evaluation(
        folder=folder,
        segments=segments,
        world_size=markers[0].world_size,
        size=markers[0].size,
        draws=markers[0].draws,
        layout=layout,
        digest=digest_of(markers),
        nonces=[marker.nonce for marker in markers],
        signed_file=paths.record_file(markers[0].rank, "marker"),
        named_metrics=[name for marker in markers for name in marker.metrics],
        meta=next((marker.meta for marker in markers if marker.meta is not None), None),
        launch=markers[0].launch_token,
        weights=weights,
        notes=notes_on_meta(markers),
    )


def _by_rank(records: Sequence[StartT]) -> dict[str, StartT]:
    return {f"rank {record.rank}": record for record in records}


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
    if excess := exceeded_limit(marker.shards, marker.layout):
        raise EvaluationFailed(f"{folder.path_of(file)} declares {excess}, which is refused.")
    return marker


def _read_other_starts(folder: Folder, files: Sequence[str], committed: set[int]) -> list[Start]:
    ranks = [rank for rank in paths.ranks_with("start", files) if rank not in committed]
    starts = (read_if_valid(folder, paths.record_file(rank, "start"), Start) for rank in ranks)
    return [start for start in starts if start]
