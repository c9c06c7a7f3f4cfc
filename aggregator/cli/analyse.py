"""The commands that look at finished evaluations: `export`, `report` and `compare`."""

from __future__ import annotations

import dataclasses
import math
import os
import shlex
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated

import pyarrow.parquet as pq
import typer
from typer import Argument, Option

from aggregator import api
from aggregator.analysis.estimate import with_fair_part
from aggregator.cli import display, options
from aggregator.cli.exit_status import BAD_USAGE, FAILED, UNFINISHED, exit_for
from aggregator.cli.output_file import output_file
from aggregator.directory.discovery import Attempt, find_attempts
from aggregator.directory.liveness import STALE_AFTER_SECONDS
from aggregator.planning.plan import Plan
from aggregator.results.partial import describe_partial, evaluate_partial
from aggregator.results.predictions import write_merged
from aggregator.results.process import process_attempt
from aggregator.results.progress import with_progress
from aggregator.results.unused_config import unused_config
from aggregator.settings import Settings
from writer.errors import EvaluationFailed, InputError
from writer.format.result import identity_of
from writer.format.result_text import error_label, title_of
from writer.storage.folder import Folder

app = typer.Typer()


@app.command()
def export(
    context: typer.Context,
    directory: options.Directory,
    output: Annotated[
        str,
        Option(
            "--output",
            "-o",
            help="A .txt, .jsonl, .csv, .parquet or .npy file, or .json for COCO or nuScenes.",
        ),
    ],
    column: Annotated[list[str] | None, Option(help="A column to write. May be repeated.")] = None,
    order_by: Annotated[
        str | None, Option(metavar="COLUMN", help="Order by this column, not by the index.")
    ] = None,
    name: Annotated[str | None, Option(help="Which evaluation, if DIR holds several.")] = None,
    step: Annotated[int | None, Option(help="Which step, if DIR holds several.")] = None,
    config: options.Config = None,
    results_in: options.Results = None,
    allow_partial: Annotated[
        bool, Option("--allow-partial", help="Write what is committed, and exit with 3.")
    ] = False,
    memory: options.MemoryLimit = None,
) -> None:
    """Write one evaluation's predictions, one line a sample, in index order."""
    from aggregator.files.export import ENDINGS
    from aggregator.files.export import export as write_file

    top, target = options.folder_at(directory, results_in), output_file(output, ENDINGS)
    if not find_attempts(top):
        raise exit_for([], top)
    attempt, given = (
        _choose(top, name, step),
        options.MetricOptions(context, config=config, memory=memory),
    )
    loaded = given.settings().config
    settings = Settings(config=loaded, add_metrics=False)
    setup = loaded.section(identity_of(attempt.folder)[0]).setup
    if setup.ground_truth and setup.ground_truth.resolve() == Path(target.path).resolve():
        raise InputError(f"-o {output} is the config's ground_truth. Name another file.")
    with display.progress_bar() as bar, tempfile.TemporaryFile() as merged:
        execution = given.execution(bar)
        write = partial(
            write_file,
            output=output,
            columns=column or [],
            order_by=order_by,
            setup=setup,
            memory=execution.memory,
        )
        status = process_attempt(attempt, settings, execution)
        result = status.result()
        if allow_partial and (part := evaluate_partial(status, settings, execution, Plan())):
            write_merged(part.evaluation, part.rows, merged, bar)
            result = dataclasses.replace(result, tasks=part.evaluation.layout.tasks)
            said = write(result, rows=pq.ParquetFile(merged))
            display.tell(f"{said} {describe_partial(part)}")
            raise typer.Exit(UNFINISHED)
    if result.error:
        display.tell(f"{error_label(result)}{title_of(result)} is {result.state}. {result.error}")
        raise typer.Exit(UNFINISHED if result.state == "waiting" else FAILED)
    display.tell(write(result))


def _choose(top: Folder, name: str | None = None, step: int | None = None) -> Attempt:
    """Finds the one evaluation under `top` that matches. Raises `InputError` otherwise."""
    newest = [one for one in find_attempts(top) if one.is_shown]
    if not newest:
        raise InputError(f"There is no evaluation under {top.path}.")
    matching = [
        attempt
        for attempt in newest
        if name in (None, identity_of(attempt.folder)[0])
        and step in (None, identity_of(attempt.folder)[1])
    ]
    if len(matching) == 1:
        return matching[0]
    paths = [
        (one.folder if one.tied_with else one.folder.parent).path for one in matching or newest
    ]
    found = f"holds {len(matching)} evaluations" if matching else "has no such evaluation"
    raise InputError(
        f"{top.path} {found}. Which one? Give one of these:\n  " + "\n  ".join(paths[-20:])
    )


def _page_file(output: str) -> Folder:
    """Checks that a page can be written at `output`, before the work of making it."""
    from aggregator.report import require_extra

    require_extra()
    return output_file(output, (".html", ".htm"))


def _write_page(target: Folder, page: str) -> None:
    with target.parent.replace(target.name) as stream:
        stream.write(page.encode(errors="replace"))


def _flags_of(given: options.MetricOptions) -> str:
    """Spells the options that were given, for a command that may be run from another folder."""
    words = []
    for field in dataclasses.fields(given)[1:]:
        value, flag = getattr(given, field.name), f"--{field.name.replace('_', '-')}"
        if value != field.default:
            value = os.path.abspath(value) if field.name == "config" else value
            for one in value if isinstance(value, list | tuple) else [value]:
                words += [flag] if one is True else [flag, str(one)]
    return shlex.join(words)


@app.command()
@options.expanded
def report(
    given: options.SliceOptions,
    directory: options.Directory,
    output: Annotated[str, Option("--output", "-o", help="The HTML file.")] = "report.html",
    results_in: options.Results = None,
    stale_after: options.StaleAfter = STALE_AFTER_SECONDS,
) -> None:
    """Write one HTML file that shows the evaluations, and opens offline."""
    from aggregator.report.offline import build_report

    top, target = options.folder_at(directory, results_in), _page_file(output)
    with display.progress_bar() as bar:
        settings, execution = given.settings(), given.execution(bar)
        results = api.shown(api.run_once(top, settings, execution))
        if not results:
            raise exit_for(results, top)
        results, progress = with_progress(results, top, stale_after)
        flags = {
            "report": _flags_of(given),
            "compare": _flags_of(dataclasses.replace(given, ci=False)),
        }
        breakdown = given.breakdown(bar)
        page = build_report(top.name, results, settings, execution, breakdown, progress, flags)
    for warning in unused_config(settings.config, results):
        display.tell(f"warning: {warning}")
    _write_page(target, page)
    display.show_line(target.path)


@app.command()
@options.expanded
def compare(
    given: options.MetricOptions,
    first: Annotated[str, Argument(metavar="A", help="One evaluation, or a folder of tasks.")],
    second: Annotated[str, Argument(metavar="B", help="Another.")],
    output: Annotated[
        str | None, Option("--output", "-o", help="Also write an HTML file that opens offline.")
    ] = None,
    results_in: Annotated[
        tuple[str, str] | None,
        Option("--results", metavar="DIR DIR", help="What `run` calls --output, for A and for B."),
    ] = None,
    as_json: options.Json = False,
    tolerance: Annotated[
        float, Option(min=0, help="On the same data, exit 0 if no metric differs by more.")
    ] = 0,
    by: Annotated[
        list[str] | None,
        Option("--by", metavar="COLUMN", help="Compare within each value of a column, too."),
    ] = None,
    steps: Annotated[
        tuple[int, int] | None,
        Option(metavar="STEP STEP", help="Which step of A and of B, if they hold several."),
    ] = None,
    allow_partial: Annotated[
        bool, Option("--allow-partial", help="Estimate from an unfinished B, and exit with 3.")
    ] = False,
) -> None:
    """Say which of two evaluations is better. Exit status: 0 identical, 1 different, 2 trouble."""
    from aggregator.analysis.compare import compare as pair

    if not math.isfinite(tolerance):
        raise InputError("--tolerance must be a finite number.")
    if output and allow_partial:
        raise InputError("-o writes the page of finished evaluations. Leave out --allow-partial.")
    target = None if output is None else _page_file(output)
    with display.progress_bar() as bar:
        settings, execution = given.settings(), given.execution(bar)
        of_b, is_early = dataclasses.replace(settings, allow_partial=allow_partial), False
        tops = [*map(options.folder_at, (first, second), results_in or (None, None))]
        pairs, troubles = _pairs_of([*zip(tops, steps or (None, None), strict=True)])
        if target and len(pairs) > 1:
            raise InputError("-o writes the page of one task. Give that task's folder in A and B.")
        bootstrap, found = given.bootstrap(bar), []
        for attempts in pairs:
            baseline, status = (process_attempt(one, settings, execution) for one in attempts)
            status, early = with_fair_part(status, of_b, execution)
            a, b, is_early = baseline.result(), status.result(), is_early or early is not None
            try:
                for result in (a, b):
                    if result.error:
                        raise EvaluationFailed(f"{result.path} is {result.state}. {result.error}")
                if b.state == "partial" and not early:
                    why = b.notes.get("estimate", "Only with resume= is its start a random share.")
                    raise EvaluationFailed(f"{b.path} is unfinished. {why}")
                compared = pair(a, b, settings, execution, bootstrap, tolerance, by or (), early)
                if target:
                    from aggregator.report.comparison import build_comparison

                    _write_page(target, build_comparison(compared, bootstrap, by or ()))
                found.append(compared.comparison)
            except EvaluationFailed as failure:
                troubles.append(str(failure))
    if as_json:
        for one in found:
            display.show_json(dataclasses.asdict(one))
    else:
        display.show_comparisons(found)
    for column in by or ():
        if found and not any(column in one.slices for one in found):
            troubles.append(found[0].not_sliced[column])
    for trouble in troubles:
        display.tell(f"error: {trouble}")
    outcome = UNFINISHED if is_early else 0 if all(one.passed for one in found) else FAILED
    raise typer.Exit(BAD_USAGE if troubles else outcome)


def _pairs_of(sides: list[tuple[Folder, int | None]]) -> tuple[list[list[Attempt]], list[str]]:
    """Pairs two folders' evaluations by name, and says which names have no partner."""
    a, b = (
        {
            identity[0]
            for identity in (identity_of(one.folder) for one in find_attempts(top) if one.is_shown)
            if step in (None, identity[1])
        }
        for top, step in sides
    )
    if len(a) == len(b) == 1 or not a & b:  # two single evaluations may have any names
        return [[_choose(top, step=step) for top, step in sides]], []
    pairs = [[_choose(top, name, step) for top, step in sides] for name in sorted(a & b)]
    return pairs, [f"Only {'A' if name in a else 'B'} has {name!r}." for name in sorted(a ^ b)]
