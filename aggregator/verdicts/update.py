"""Brings an evaluation's verdict columns up to date, with as few calls as can be."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from aggregator.custom.scorers.calls import Answer, Cell
from aggregator.pipeline.dedup import Selection
from aggregator.settings import OnProgress
from aggregator.shards.evaluation import Evaluation
from aggregator.shards.files import scorer_file
from aggregator.shards.shard_file import Columns
from aggregator.shards.take import read_rows_at, rows_within
from aggregator.shards.verdicts import CellType, Scored, read_table
from aggregator.verdicts.calling import GIVE_UP_AFTER, Calls, Row, rows_of
from aggregator.verdicts.named import NamedScorer, Refused
from aggregator.verdicts.store import VerdictStore, mark_finished, require_attempt
from writer.errors import EvaluationFailed
from writer.format import arrays, column_types, paths
from writer.format.columns import INDEX, Role, role_of
from writer.format.messages import some_of, without_secrets
from writer.format.records import Layout, crc32, replace_record
from writer.format.shards import encode_shard

_CHUNK_BYTES = 16 << 20
_RENAME = "Return it under another key, or name the scorer, as in metrics={name: scorer}."


class Due(NamedTuple):
    """A table to make. With no `scorer`, it is made from the stored verdicts alone."""

    name: str
    version: str
    scorer: NamedScorer | None
    origin: str | None = None


def tables_due(evaluation: Evaluation, scorers: Sequence[NamedScorer]) -> list[Due]:
    """Finds the scorers that have samples left to try, and the tables that are damaged."""
    visit = _visit_of(evaluation)
    stored = {one.scorer: one for one in evaluation.scored}
    due = {
        name: Due(name, one.version, None, one.origin)
        for name, one in stored.items()
        if not _is_intact(evaluation, one)
    }
    for scorer in scorers if evaluation.rows else ():
        one = None if scorer.name in due else stored.get(scorer.name)
        is_done = one and one.version == scorer.version and not one.failure
        if is_done or (one and visit in scorer.metric.visited):
            scorer.metric.visited.add(visit)
        else:
            due[scorer.name] = Due(scorer.name, scorer.version, scorer)
    return list(due.values())


def make_tables(
    evaluation: Evaluation,
    due: Sequence[Due],
    scorers: Sequence[NamedScorer],
    selection: Selection,
    report: OnProgress,
    before_change: Callable[[Evaluation], None] = lambda evaluation: None,
) -> Evaluation:
    """Makes the calls, stores the tables, and returns the evaluation with their columns.

    `before_change` is given each new evaluation before its record is stored. Raises `Refused`,
    `EvaluationFailed` or `OSError`.
    """
    logged = evaluation.with_scored(())
    settled = {one.name for one in scorers} - {one.name for one in due}
    for one in due:
        rest = [other for other in evaluation.scored if other.scorer != one.name]
        # A scorer that is not named now gives way, as it must when a function is renamed.
        taken = {
            c: other.scorer for other in rest if other.scorer in settled for c in other.columns
        }
        before = next((other for other in evaluation.scored if other.scorer == one.name), None)
        cells, failure = _collect_verdicts(logged, one, before, selection, taken, report)
        scored = _store_table(logged, one, selection, cells, failure)
        if scored not in evaluation.scored:
            kept = [other for other in rest if other.columns.keys().isdisjoint(scored.columns)]
            outdated = [other for other in evaluation.scored if other not in kept]
            evaluation = logged.with_scored([*kept, scored])
            before_change(evaluation)
            _replace_records(evaluation, outdated, scored)
        mark_finished(logged.folder, one.name)
        if one.scorer:
            one.scorer.metric.visited.add(_visit_of(evaluation))
            settled.add(one.name)
    return evaluation


def _visit_of(evaluation: Evaluation) -> tuple[str, str]:
    return evaluation.folder.path, evaluation.digest


def _is_intact(evaluation: Evaluation, scored: Scored) -> bool:
    try:
        read_table(evaluation.folder, scored, evaluation.rows)
    except EvaluationFailed:
        return False
    return True


def _replace_records(evaluation: Evaluation, outdated: Sequence[Scored], new: Scored) -> None:
    folder = evaluation.folder
    for old in outdated:
        if old.scorer != new.scorer:
            folder.delete(scorer_file(old.scorer))
    replace_record(folder, scorer_file(new.scorer), new)
    for old in outdated:
        if old.table_file != new.table_file:
            (folder / paths.VERDICTS).delete(old.table_file)


def _collect_verdicts(
    logged: Evaluation,
    due: Due,
    before: Scored | None,
    selection: Selection,
    taken: Mapping[str, str],
    report: OnProgress,
) -> tuple[list[Mapping[str, Cell]], str | None]:
    """Makes the calls that are due. Returns each kept row's cells, and why any have none."""
    store, kept = VerdictStore(logged.folder, due.name, due.version, due.scorer), selection.kept
    check = partial(check_names, due.name, logged.layout, taken)
    calls = Calls(due.scorer.metric, store, check) if due.scorer else None
    digests: list[str] = []
    lacking: dict[str, Any] = {}  # the ids of the rows that had no verdict, by digest

    def report_progress() -> bool:
        done = len(digests) - len(lacking) + (calls.ended if calls else 0)
        report(f"Scoring with {due.name}", done, len(kept))
        return True

    def chunks() -> Iterator[Iterator[Row]]:
        names, step = [INDEX, *logged.layout.columns], rows_within(logged, _CHUNK_BYTES)
        return map(rows_of, read_rows_at(logged, kept, names, step))

    def rows_to_score() -> Iterator[Row]:
        for chunk in chunks():
            for row in chunk:
                digests.append(row.digest)
                if verdict := store.find(row.digest):
                    check(verdict.value)
                else:
                    lacking[row.digest] = row.sample[INDEX]
                    yield row
            report_progress()

    if calls and before and before.version != due.version:
        count = sum(not store.find(row.digest) for chunk in chunks() for row in chunk)
        if count:
            logging.getLogger("gatherless").warning(
                f"The scorer {due.name!r} has changed, so scoring {logged.folder.path!r} again "
                f"takes {count:,} call{'s' * (count > 1)}. version={before.version!r} would "
                "keep the stored verdicts."
            )
    rows = rows_to_score()
    if calls:
        calls.make(rows, report_progress)
    for _ in rows:  # those that no call is made for
        pass
    store.tidy()
    verdicts = map(store.find, digests)
    cells = [cells_of(due.name, one.value) if one else {} for one in verdicts]
    missing = {digest: id_ for digest, id_ in lacking.items() if not store.find(digest)}
    failure = _explain_failure(due.name, missing, calls) if missing else None
    if failure and all(isinstance(cell, str) for row in cells for cell in row.values()):
        # Nothing says what its columns are, and some null metric has to carry the reason.
        is_free = not _explain_clash(due.name, logged.layout, taken) and not any(cells)
        cells[0] = {**cells[0], due.name if is_free else f"{due.name}/verdict": None}
    return cells, failure


def _store_table(
    logged: Evaluation,
    due: Due,
    selection: Selection,
    cells: Sequence[Mapping[str, Cell]],
    failure: str | None,
) -> Scored:
    columns, types = to_columns(due.name, [*cells, {}])
    # A repeat takes the verdict of its kept copy, and a row with neither takes the empty one.
    positions = np.full(logged.rows, len(cells))
    positions[selection.kept] = np.arange(len(cells))
    positions[selection.dropped] = positions[selection.originals]
    by_row = {name: column.take(arrays.from_numpy(positions)) for name, column in columns.items()}
    data = encode_shard(by_row, [logged.rows], logged.layout)
    scored = Scored(
        scorer=due.name,
        version=due.version,
        markers_digest=logged.digest,
        columns=types,
        table_bytes=len(data),
        table_crc32=crc32(data),
        failure=failure,
        origin=due.origin,
    )
    require_attempt(logged.folder)
    with (logged.folder / paths.VERDICTS).replace(scored.table_file) as stream:
        stream.write(data)
    return scored


def _explain_failure(name: str, missing: Mapping[str, Any], calls: Calls | None) -> str:
    ids = list(dict.fromkeys(missing.values()))
    said = f"The scorer {name!r} has no verdict for id{'s' * (len(ids) > 1)} {some_of(ids)}."
    if calls is None:
        return f"{said} Name it to `aggregator run`, which scores only those."
    first_with: dict[str, Any] = {}
    for digest, id_ in missing.items():
        if digest in calls.failures:
            first_with.setdefault(calls.failures[digest], id_)
    for why, id_ in list(first_with.items())[:3]:
        said += f" At id {id_!r} it {without_secrets(why).removesuffix('.')}."
    if calls.has_given_up:
        said += f" The rest were left after {GIVE_UP_AFTER} failures in a row."
    return f"{said} The next run that names it tries only those again."


def cells_of(scorer: str, answer: Answer) -> Mapping[str, Cell]:
    return answer if isinstance(answer, dict) else {scorer: answer}


def _explain_clash(column: str, logged: Layout, others: Mapping[str, str]) -> str | None:
    """Says why a scorer cannot have this column. `others` gives other scorers' columns' owners."""
    if column in logged.columns or column in logged.batch_values:
        return "which was logged too"
    if column == INDEX or role_of(column) in (Role.WEIGHT, Role.DRAW):
        return "whose name is reserved"
    return f"and so does the scorer {others[column]!r}" if column in others else None


def check_names(scorer: str, logged: Layout, others: Mapping[str, str], answer: Answer) -> None:
    """Raises `Refused`."""
    for column in cells_of(scorer, answer):
        if why := _explain_clash(column, logged, others):
            raise Refused(f"The scorer {scorer!r} gives the column {column!r}, {why}. {_RENAME}")


def to_columns(
    scorer: str, rows: Sequence[Mapping[str, Cell]]
) -> tuple[Columns, dict[str, CellType]]:
    """Gives each column and its type. What a row lacks is null. Raises `Refused`."""
    columns, types = {}, {}
    for name in dict.fromkeys(name for row in rows for name in row):
        cells = [row.get(name) for row in rows]
        kinds = {type(cell) for cell in cells if cell is not None}
        if str in kinds and len(kinds) > 1:
            raise Refused(
                f"The scorer {scorer!r} gave both text and numbers as {name!r}. "
                "Make it return one kind. If it has a version, change that too."
            )
        types[name] = _type_of(kinds)
        if types[name] in ("int", "float"):
            number = int if types[name] == "int" else float
            cells = [None if cell is None else number(cell) for cell in cells]
        columns[name] = pa.array(cells, column_types.to_arrow(types[name]))
    return columns, types


def _type_of(kinds: set[type]) -> CellType:
    if str in kinds:
        return "string"
    if float in kinds or not kinds:
        return "float"
    return "int" if int in kinds else "bool"
