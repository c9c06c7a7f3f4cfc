"""Gives a running evaluation the verdicts that are stored, with no call and no write."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from aggregator.pipeline.dedup import Selection
from aggregator.shards.evaluation import Evaluation
from aggregator.shards.shard_file import Columns, ShardFile
from aggregator.shards.take import WINDOW_BYTES, read_rows_at, rows_within
from aggregator.shards.verdicts import Scored
from aggregator.verdicts.calling import rows_of
from aggregator.verdicts.named import NamedScorer
from aggregator.verdicts.store import VerdictStore
from aggregator.verdicts.update import cells_of, to_columns
from writer.format.arrays import Array, take_rows
from writer.format.columns import INDEX


@dataclass(frozen=True, kw_only=True)
class JudgedSoFar(Evaluation):
    """Its verdict columns are in memory. Only the rows that `is_judged` marks may be scored.

    The others repeat some row's verdicts, since a gap would make every selection's metrics null.
    """

    verdicts: Columns
    is_judged: Array

    @cached_property
    def shards(self) -> list[ShardFile]:
        shards, start = [], 0
        for shard in self._logged_shards:
            rows = np.arange(start, start := start + shard.listed.rows)
            verdicts = {name: take_rows(column, rows) for name, column in self.verdicts.items()}
            shards.append(replace(shard, verdicts=verdicts))
        return shards


def judged_so_far(
    evaluation: Evaluation, scorers: Sequence[NamedScorer], selection: Selection
) -> Evaluation:
    logged = evaluation.with_scored(())
    names, step = [INDEX, *logged.layout.columns], rows_within(logged, WINDOW_BYTES)
    chunks = read_rows_at(logged, selection.kept, names, step)
    digests = [row.digest for chunk in chunks for row in rows_of(chunk)]
    is_judged, scored = np.ones(logged.rows, bool), []
    columns: Columns = {}
    for one in scorers:
        verdicts = [*map(VerdictStore(logged.folder, one.name, one.version, None).find, digests)]
        cells = [cells_of(one.name, verdict.value) for verdict in verdicts if verdict]
        has_one, at = np.array([*map(bool, verdicts)]), np.zeros(logged.rows, np.int64)
        is_judged[selection.kept[~has_one]] = False
        at[selection.kept[has_one]] = np.arange(len(cells))
        at[selection.dropped] = at[selection.originals]
        found, types = to_columns(one.name, cells)
        columns |= {name: take_rows(column, at) for name, column in found.items()}
        scored.append(
            Scored(
                scorer=one.name,
                version=one.version,
                markers_digest=logged.digest,
                columns=types,
                table_bytes=0,
                table_crc32="",
            )
        )
    same = {field.name: getattr(logged, field.name) for field in fields(logged)}
    return JudgedSoFar(**same, verdicts=columns, is_judged=is_judged).with_scored(scored)
