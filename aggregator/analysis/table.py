"""Lays out runs and steps by evaluation names, with errors, an average and paired tests."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple, Protocol, TypeAlias

from aggregator.analysis.pairing import have_same_samples
from aggregator.analysis.resampling import TAIL
from aggregator.analysis.rescore import Rescorer
from aggregator.analysis.spread import Difference, Spread, p_value
from aggregator.metrics.definition import BadGrouping, Undefined
from aggregator.metrics.flags import NO_ANSWER
from aggregator.results.directions import directions_of
from aggregator.results.leading import contenders_of, leading_metric, wholes_first
from aggregator.results.methods import method_of
from aggregator.settings import Execution, Settings
from writer.errors import EvaluationFailed, InputError
from writer.format.messages import some_of
from writer.format.result import Result

AVERAGE = "average"
_NO_METRIC = "(no metric)"
_NOT_COMPUTED = "It has not been computed. Pass --config, or name it in `aggregator run --metrics`."
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^(]*\))")


class Row(NamedTuple):
    """A run at one step."""

    run: str
    step: int

    def __str__(self) -> str:
        return f"{self.run}:{self.step}"


Results: TypeAlias = dict[Row, Result]


@dataclass
class Cell:
    """One value. `mark` says why there is none, or why it is unlike the column's others."""

    value: float | None = None
    stderr: float | None = None
    mark: str | None = None
    difference: float | None = None
    p: float | None = None
    verdict: str | None = None
    paired: Difference | None = None

    def judge(self, differences: Sequence[Difference], higher_is_better: bool | None) -> None:
        self.difference, self.p = fmean(one.value for one in differences), p_value(differences)
        if self.p > 2 * TAIL:
            self.verdict = "not told apart"
        elif higher_is_better is None:
            self.verdict = "different"
        else:
            self.verdict = "better" if (self.difference > 0) == higher_is_better else "worse"


class Column(NamedTuple):
    """One metric of one evaluation name, with a cell for every row."""

    title: str
    name: str
    higher_is_better: bool | None
    cells: dict[Row, Cell]


@dataclass
class Table:
    """The rows, the columns with the average last, and the sentences that go under them."""

    rows: list[Row]
    baseline: Row | None
    columns: list[Column] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_damaged: bool = False  # stored samples could not be read, which may pass


class Budget(Protocol):
    """Says which columns are quick enough to get standard errors."""

    def may_read(self, results: Sequence[Result]) -> bool: ...

    def may_resample(self, rescorer: Rescorer, key: str, cells: int) -> bool: ...


def build_table(
    results: Iterable[Result],
    metrics: Sequence[str],
    baseline: str | None,
    settings: Settings,
    execution: Execution,
    budget: Budget | None = None,
) -> Table:
    """Raises `InputError` for a metric or a baseline that is not among the results."""
    by_name: dict[str, Results] = {}
    for one in sorted(results, key=lambda r: (r.name, r.run, r.step, r.state == "complete")):
        if one.state != "superseded":
            by_name.setdefault(one.name, {})[Row(one.run, one.step)] = one
    chosen = dict.fromkeys(_choose_columns(by_name, metrics, settings))
    rows = sorted({row for name, _ in chosen for row in by_name[name]})
    table = Table(rows, None if baseline is None else _find_row(rows, baseline))
    for name, key in chosen:
        _add_column(table, name, key, by_name[name], settings, execution, budget)
    if rows:
        _add_average(table)
    return table


def _choose_columns(
    by_name: dict[str, Results], metrics: Sequence[str], settings: Settings
) -> Iterator[tuple[str, str]]:
    keys = {
        name: [*dict.fromkeys(key for one in results.values() for key in wholes_first(one))]
        for name, results in by_name.items()
    }
    known = {f"{name}/{key}": (name, key) for name in keys for key in keys[name]}
    asked = [
        part.strip()
        for text in metrics
        for part in ([text] if text in {*by_name, *known} else _COMMA_OUTSIDE_BRACKETS.split(text))
    ]
    for text in asked or by_name:
        if text in by_name:
            runs: dict[str, list[Result]] = {}
            for row, result in by_name[text].items():
                runs.setdefault(row.run, []).append(result)
            steps = ([contenders_of(one, settings) for one in run] for run in runs.values())
            yield text, leading_metric(*steps) or next(iter(keys[text]), _NO_METRIC)
            continue
        found = [one for title, one in known.items() if text in (title, one[1])]
        # Nothing is known yet of the metrics of a name that has no complete evaluation.
        found += [
            (name, text.removeprefix(f"{name}/"))
            for name in keys
            if not keys[name] and text.startswith(f"{name}/")
        ]
        if not found:
            near = [title for title, one in known.items() if text.startswith(f"{one[0]}/")]
            raise InputError(
                f"No evaluation has the metric {text!r}. Choose from {some_of(near or [*known])}, "
                "or compute it first with `aggregator run --metrics`."
            )
        yield from found


def _find_row(rows: Sequence[Row], text: str) -> Row:
    if found := [r for r in rows if r.run == text] or [r for r in rows if str(r) == text]:
        return found[-1]
    raise InputError(
        f"The baseline {text!r} is no row of the table. Give RUN or RUN:STEP, from "
        f"{some_of([str(row) for row in rows])}."
    )


def _add_column(
    table: Table,
    name: str,
    key: str,
    results: Results,
    settings: Settings,
    execution: Execution,
    budget: Budget | None,
) -> None:
    title, cells = f"{name}/{key}", {row: Cell(mark="missing") for row in table.rows}
    values: dict[Row, float] = {}

    def note(row: Row, text: str) -> None:
        table.notes.append(f"In {row}, {title}: {text}")

    for row, result in results.items():
        if result.state != "complete":
            cells[row] = Cell(mark="failed" if result.state == "failed" else "unfinished")
            note(row, result.error or f"It is {result.state}.")
        elif (value := result.metrics.get(key)) is None:
            cells[row] = Cell(mark="no value")
            note(row, result.notes.get(key, _NOT_COMPUTED))
        else:
            cells[row], values[row] = Cell(value), value
            for doubt in filter(None, map(result.notes.get, ("ranks", "attempt"))):
                note(row, doubt)
            if NO_ANSWER in (said := result.notes.get(key, "")):  # failed requests lower the value
                note(row, said)

    # The first sets the column's samples and recipe: the baseline, or else one of the commonest.
    kinds = {row: (results[row].samples or 0, method_of(key, results[row])) for row in values}
    counts = Counter(kinds.values())
    order = sorted(values, key=lambda r: (r != table.baseline, -counts[kinds[r]], -kinds[r][0]))
    direction = directions_of(results[order[0]], settings)[key] if order else None
    table.columns.append(Column(title, name, direction, cells))
    first: Rescorer | None = None
    baseline: Spread | None = None
    is_read = is_quick = not budget or budget.may_read([results[row] for row in order])
    for row in order:
        cell, (samples, method) = cells[row], kinds[row]
        if method != kinds[order[0]][1]:
            cell.mark = "other recipe"
            note(row, f"It was made with {method}, and {order[0]} with {kinds[order[0]][1]}.")
        elif samples != kinds[order[0]][0]:
            cell.mark = "other samples"
            note(row, f"It has {samples:,} samples, and {order[0]} has {kinds[order[0]][0]:,}.")
        if not is_read:
            continue
        try:
            rescorer = Rescorer(results[row], settings, execution)
            if not cell.mark and first and not have_same_samples(first, rescorer):
                cell.mark = "other samples"
                note(row, f"Its ids, draws or targets are not those of {order[0]}.")
            first = first or (None if cell.mark else rescorer)
            is_quick = is_quick and (not budget or budget.may_resample(rescorer, key, len(order)))
            if not is_quick:
                continue
            spread = Spread(rescorer, key, values[row])
            cell.stderr = spread.error
            if row == table.baseline:
                baseline = spread
            elif baseline and not cell.mark:
                cell.paired = spread.less(baseline)
                cell.judge([cell.paired], direction)
        except (Undefined, BadGrouping, EvaluationFailed) as why:
            note(row, f"It has no {'standard error' if cell.stderr is None else 'test'}. {why}")
            table.is_damaged |= isinstance(why, EvaluationFailed) and not results[row].cleaned
    if not is_quick:
        work = "standard errors" if is_read else "standard errors, and the check of its ids,"
        table.notes.append(f"For {title}, the {work} would be slow. `aggregator table` has them.")


def _add_average(table: Table) -> None:
    """Averages the same columns in every row, since averages of different ones do not compare."""
    # Two metrics of one name share their samples, and a loss would cancel an accuracy.
    firsts = [c for c in table.columns if c is next(o for o in table.columns if o.name == c.name)]
    directions = {one.higher_is_better for one in firsts if _has_values(one)} or {None}
    direction = next(one for one in (True, False, None) if one in directions)
    alike = [one for one in firsts if one.higher_is_better is direction or not _has_values(one)]
    if direction and any(_has_values(one) and _is_a_share(one) for one in alike):
        alike = [one for one in alike if _is_a_share(one)]  # BLEU's points would swamp them
    # A row that lacks a value or is unlike throughout, as a trial is, costs the others no column.
    full = [
        row
        for row in table.rows
        if all(one.cells[row].value is not None for one in alike)
        and not all(one.cells[row].mark for one in alike)
    ]
    used = [one for one in alike if not any(one.cells[row].mark for row in full)]
    averages = {row: Cell(mark="no value") for row in table.rows}
    for row in table.rows:
        cells = [one.cells[row] for one in used]
        if not cells or any(cell.mark for cell in cells):
            continue
        average = averages[row] = Cell(fmean(c.value for c in cells if c.value is not None))
        if len(errors := [c.stderr for c in cells if c.stderr is not None]) == len(cells):
            average.stderr = math.hypot(*errors) / len(cells)
        if len(paired := [c.paired for c in cells if c.paired]) == len(cells):
            average.judge(paired, direction)
    if left_out := [one.title for one in table.columns if not any(one is c for c in used)]:
        table.notes.append(
            f"Every average leaves out {', '.join(left_out)}. It takes one metric of each name, "
            "all in one direction and on one scale, and no column with other samples or "
            "another recipe."
        )
    if lacking := [str(row) for row, cell in averages.items() if cell.mark]:
        table.notes.append(
            f"There is no average for {some_of(lacking)}, where a cell is empty or marked. "
            "`aggregator table --metrics` can choose fewer columns."
        )
    table.columns.append(Column(AVERAGE, AVERAGE, direction, averages))


def _is_a_share(column: Column) -> bool:
    return all(abs(cell.value or 0) <= 1 for cell in column.cells.values())


def _has_values(column: Column) -> bool:
    return any(cell.value is not None for cell in column.cells.values())
