"""Results for people and for programs: tables on a terminal, plain lines in a pipe, or JSON."""

from __future__ import annotations

import atexit
import dataclasses
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TYPE_CHECKING, Any, TextIO

from aggregator.metrics.metric import Metric
from aggregator.settings import OnProgress, ignore_progress
from writer.format.messages import describe_value, some_of
from writer.format.progress import RankProgress
from writer.format.result import Result
from writer.format.result_text import (
    cells_of,
    format_interval,
    format_number,
    headline_of,
    printable,
    remarks_of,
    title_of,
)

if TYPE_CHECKING:
    from aggregator.analysis.compare import Comparison

_STATE_STYLES = {"complete": "green", "failed": "red", "superseded": "dim"}
_results: TextIO = sys.stdout


@contextmanager
def output_kept_for_results() -> Iterator[None]:
    """Sends what Ray or a user's metric prints to standard error, or it would break `--json`."""
    global _results
    _results = sys.stdout
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        # Ray also prints as the process exits. What is registered last runs first.
        atexit.unregister(_give_up_output)
        atexit.register(_give_up_output)


def _give_up_output() -> None:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    sys.stdout = sys.stderr


def tell(message: str) -> None:
    _write_lines(sys.stderr, map(printable, message.split("\n")))


def _write_lines(stream: TextIO, lines: Iterable[str]) -> None:
    """Writes in one call. Unbuffered, `print` makes two, and a job's output may come between."""
    stream.write("\n".join(lines) + "\n")
    stream.flush()


def show_json(record: dict[str, Any]) -> None:
    _write_lines(_results, [json.dumps(record)])


def tell_advance(result: Result) -> None:
    tell(f"{title_of(result)}: {result.error}")


def tell_estimate(result: Result) -> None:
    values = {key: result.metrics.get(key) for key in result.intervals}
    cells = " ".join(f"{key}={cell}" for key, cell in cells_of(values, result.intervals))
    title = f"{title_of(result)} {describe_value('resume', result.resume)}"
    said = f"estimate {cells}" if cells else "no estimate with an interval"
    tell(f"{title}: {said}. {result.notes['estimate']}")


def show_result(result: Result, *, as_json: bool) -> None:
    if as_json:
        show_json(result.to_dict())
    elif _results.isatty():
        _show_table(result)
    else:
        values = (f"{key}={format_number(value)}" for key, value in result.metrics.items())
        lines = [" ".join([headline_of(result), *values]), *remarks_of(result)]
        for key, ends in result.intervals.items():
            lines.append(f"  interval of {key}: {format_interval(ends)}")
        for by, found in result.slices.items():
            for one in found:
                cells = (
                    f"{key}={cell}" for key, cell in cells_of(one["metrics"], one["intervals"])
                )
                lines.append(" ".join([f"  {by}={one['value']}: samples={one['samples']}", *cells]))
        show_line(*lines)


def show_line(*lines: str) -> None:
    _write_lines(_results, map(printable, lines))


def show_health(result: Result) -> None:
    def cell(value: object) -> str:
        if isinstance(value, float):
            return format_number(value)
        return "unknown" if value is None else str(value)

    rows = [[*map(cell, rank.values())] for rank in result.health["ranks"]]
    show_columns(list(result.health["ranks"][0]) if rows else [], rows, piped_header=True)


def show_comparisons(comparisons: Sequence[Comparison]) -> None:
    """Shows each in full. Of several, the answers come first."""
    are_several = len(comparisons) > 1
    for one in comparisons:
        show_line(f"{one.name}: {one.answer}" if are_several else one.answer)
    for one in comparisons:
        if are_several:
            show_line("", f"{one.name}:")
        _show_fixed_and_broken(one)
        _show_differences(one)


def _show_fixed_and_broken(comparison: Comparison) -> None:
    for verb, count, ids in (
        ("fixed", comparison.fixed, comparison.fixed_ids),
        ("broke", comparison.broken, comparison.broken_ids),
    ):
        if count is not None:
            which = f": ids {some_of(ids[:8], count)}" if count else ""
            show_line(f"B {verb} {count:,} of the samples{which}.")
    for by, found in comparison.slices.items():
        rows = [
            [
                str(one["value"]),
                f"{one['samples']:,}",
                *(format_number(one[field]) for field in ("a", "b", "difference")),
                format_interval(one["interval"]),
                (one["better"] or "").upper(),
                *("" if one[field] is None else f"{one[field]:,}" for field in ("fixed", "broken")),
            ]
            for one in found
        ]
        header = (by, "samples", "A", "B", "B - A", "95% interval", "better", "fixed", "broken")
        show_columns(header, rows, piped_header=True)
    for why in comparison.not_sliced.values():
        show_line(why)


def _show_differences(comparison: Comparison) -> None:
    show_line(f"A: {comparison.a}", f"B: {comparison.b}", *comparison.findings)
    absent = dict.fromkeys(
        k for k, one in comparison.metrics.items() if one["a"] is one["b"] is None
    )
    rows = [
        [
            key,
            *(format_number(one[field]) for field in ("a", "b", "difference")),
            format_interval(one["interval"]),
        ]
        for key, one in comparison.metrics.items()
        if key not in absent
    ]
    header = ("metric", "A", "B", "B - A on shared samples", "95% interval")
    show_columns(header, rows, piped_header=True)
    if absent:
        show_line(f"Null on both sides: {some_of([*absent], shown=3)}.")
    for field, changes in (
        ("id", comparison.changed_samples),
        ("class", comparison.changed_classes),
    ):
        rows = [
            [str(c[field]), c["measure"] or "", format_number(c["a"]), format_number(c["b"])]
            for c in changes
        ]
        show_columns((f"{field} that changed most", "measure", "A", "B"), rows, piped_header=True)
    tolerated = comparison.passed and comparison.verdict != "identical"
    heading = "Verdict so far" if comparison.is_estimate else "Verdict"
    show_line(f"{heading}: {comparison.verdict}{', within the tolerance' * tolerated}")


def show_status(result: Result, unfinished: Sequence[RankProgress], *, as_json: bool) -> None:
    if as_json:
        show_json({**result.to_dict(), "ranks": [dataclasses.asdict(r) for r in unfinished]})
        return
    lines = [headline_of(result), *([f"  {result.error}"] if result.error else [])]
    for rank in unfinished:
        where = f" on {rank.host}" if rank.host else ""
        silence = f" for {rank.silent_seconds:,.0f} s" if rank.silent_seconds else ""
        detail = f", {rank.rows:,} rows after {rank.elapsed_seconds:.0f} s"
        detail = detail if rank.state in ("running", "silent") else ""
        if result.progress:
            detail = f", {rank.rows:,} samples in {rank.elapsed_seconds:.0f} s"
        who = "worker" if result.progress else "rank"
        lines.append(f"  {who} {rank.rank}{where}: {rank.state}{silence}{detail}")
    show_line(*lines, *(f"  {text}" for text in result.health.get("findings", [])))


def show_columns(
    header: Sequence[str], rows: Sequence[Sequence[str]], *, piped_header: bool = False
) -> None:
    if not rows:
        return
    if not _results.isatty():
        rows = [header, *rows] if piped_header else rows
        _write_lines(_results, ("\t".join(map(printable, row)) for row in rows))
        return
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(
        *(Column(Text(printable(name)), overflow="fold") for name in header), box=box.SIMPLE_HEAD
    )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(file=_results).print(table)


def describe_metric(metric: Metric) -> tuple[str, str, str, str]:
    options = {key: one.default for key, one in metric.options.items() if key != "k"}
    return (
        (metric.name + ("@K" if "k" in metric.options else "")).replace("^@", "^"),
        ", ".join(metric.tasks) or f"any with {' or '.join(metric.needs_one_of)}",
        ", ".join(f"{key}={default}".lower() for key, default in options.items()),
        metric.summary,
    )


def _show_table(result: Result) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console(file=_results)
    console.print(Text(printable(headline_of(result)), _STATE_STYLES.get(result.state, "yellow")))
    show_columns(("metric", "value"), cells_of(result.metrics, result.intervals))
    for by, found in result.slices.items():
        cells = [dict(cells_of(one["metrics"], one["intervals"])) for one in found]
        keys = list(dict.fromkeys(key for one in cells for key in one))
        rows = [
            [str(one["value"]), f"{one['samples']:,}", *(values.get(key, "") for key in keys)]
            for one, values in zip(found, cells, strict=True)
        ]
        show_columns((by, "samples", *keys), rows)
    for remark in remarks_of(result):
        console.print(Text(printable(remark)))


@contextmanager
def progress_bar() -> Iterator[OnProgress]:
    """Shows a bar on standard error while work is under way, on a terminal only."""
    if not sys.stderr.isatty():
        yield ignore_progress
        return
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task("")

    def report(activity: str, done: int, total: int) -> None:
        bar.update(task, description=activity, completed=done, total=total)
        if done < total:
            bar.start()
        else:
            bar.stop()

    try:
        yield report
    finally:
        bar.stop()
