"""Each command's arguments and exit status."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Annotated

import typer
from typer import Option

from aggregator import api
from aggregator.cli import display, options
from aggregator.config import load_config
from aggregator.discovery import Attempt, find_attempts
from aggregator.job_end import JobEnd
from aggregator.metrics.column_totals import COLUMN_METRICS
from aggregator.metrics.custom import entry_points
from aggregator.metrics.registry import METRICS
from aggregator.metrics.requests import parse_requests
from aggregator.settings import Settings
from aggregator.settle import inspect, settle
from aggregator.sinks import sending
from writer.errors import InputError
from writer.format.ranks import call_roll
from writer.format.result import Result, identity_of
from writer.format.storage import Folder

FAILED, BAD_USAGE, UNFINISHED = 1, 2, 3

app = typer.Typer(
    help="Merge what the ranks logged, and compute the metrics. Exit status: 0 all complete, "
    "1 one failed, 2 bad usage, 3 one is unfinished or there is none.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.callback()
def before_any_command(context: typer.Context) -> None:
    if not set(context.help_option_names) & set(sys.argv):
        display.keep_output_for_results()


@app.command()
def run(
    directory: options.Directory,
    metrics: options.Metrics = None,
    config: options.Config = None,
    as_json: options.Json = False,
    everything: options.All = False,
    wait: Annotated[
        float, Option(min=0, metavar="SECONDS", help="Wait this long for unfinished ranks.")
    ] = 0,
    no_predictions: options.NoPredictions = False,
    repeats: options.Repeats = options.RepeatChoice.check,
    engine: options.Engine = options.EngineChoice.threads,
) -> None:
    """Aggregate what is there, and exit."""
    top, requests = options.folder_at(directory), parse_requests(metrics)
    with display.progress_bar() as bar:
        settings = Settings(
            requests,
            load_config(config),
            repeats.value,
            not no_predictions,
            on_progress=bar,
            engine=engine.connect(),
        )
        results = api.run_when_finished(top, settings, wait)
    for warning in settings.config.unused_sections(result.name for result in results):
        display.tell(f"warning: {warning}")
    results = api.shown(results, top, everything=everything)
    for result in results:
        display.show_result(result, as_json=as_json)
    raise _exit_for(results, top)


@app.command()
@options.with_sinks
def watch(
    directory: options.Directory,
    metrics: options.Metrics = None,
    config: options.Config = None,
    as_json: options.Json = False,
    everything: options.All = False,
    no_predictions: options.NoPredictions = False,
    repeats: options.Repeats = options.RepeatChoice.check,
    engine: options.Engine = options.EngineChoice.threads,
    until_input_ends: Annotated[bool, Option("--until-input-ends", hidden=True)] = False,
    **sinks: str | None,
) -> None:
    """Aggregate each evaluation as it completes, until stopped."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), display.progress_bar() as bar:
        from aggregator.watch import Watcher

        top, requests = options.folder_at(directory), parse_requests(metrics)
        settings = Settings(
            requests,
            load_config(config),
            repeats.value,
            not no_predictions,
            on_progress=bar,
            engine=engine.connect(),
        )
        job = JobEnd(sys.stdin) if until_input_ends else None  # for Writer(aggregate=True)
        results = Watcher(top, settings).follow(job)
        with sending(sinks, top, display.tell) as send, closing(results):
            display.tell(f"Watching {top.path}")
            for result in results:
                send(result)
                if api.shown([result], top, everything=everything):
                    display.show_result(result, as_json=as_json)


@app.command()
def status(
    directory: options.Directory, as_json: options.Json = False, everything: options.All = False
) -> None:
    """Show each evaluation's state, and each unfinished rank's host and progress."""
    top, results = options.folder_at(directory), []
    for attempt in find_attempts(top):
        for result in api.shown([inspect(attempt)], top, everything=everything):
            roll = call_roll(attempt.folder, attempt.files) if result.error else None
            display.show_status(result, roll.unfinished if roll else [], as_json=as_json)
            results.append(result)
    raise _exit_for(results, top)


@app.command()
def export(
    directory: options.Directory,
    output: Annotated[
        str,
        Option(
            "--output",
            "-o",
            help="A .txt, .jsonl, .csv or .parquet file, or .json for COCO or nuScenes.",
        ),
    ],
    column: Annotated[list[str] | None, Option(help="A column to write. May be repeated.")] = None,
    order_by: Annotated[
        str | None, Option(metavar="COLUMN", help="Order by this column, not by the index.")
    ] = None,
    name: Annotated[str | None, Option(help="Which evaluation, if DIR holds several.")] = None,
    step: Annotated[int | None, Option(help="Which step, if DIR holds several.")] = None,
    config: options.Config = None,
) -> None:
    """Write one evaluation's predictions, one line a sample, in index order."""
    from aggregator.export import export as write

    top = options.folder_at(directory)
    attempt, loaded = _choose(top, name, step), load_config(config)
    with display.progress_bar() as bar:
        result = settle(attempt, Settings(config=loaded, add_metrics=False, on_progress=bar)).result
    if result.error:
        display.tell(f"error: {display.title_of(result)} is {result.state}. {result.error}")
        raise typer.Exit(UNFINISHED if result.state == "waiting" else FAILED)
    display.tell(write(result, output, column or [], order_by, loaded.section(result.name).setup))


@app.command("metrics")
def list_metrics() -> None:
    """List the metrics, with their tasks and options."""
    rows = [display.describe_metric(metric) for metric in METRICS]
    rows += [(f"{name}:COLUMN", "any", "", one.summary) for name, one in COLUMN_METRICS.items()]
    rows += [(name, "any", "", f"From {point.value}") for name, point in entry_points().items()]
    display.show_columns(("metric", "tasks", "options", "what it is"), rows)


def _choose(top: Folder, name: str | None, step: int | None) -> Attempt:
    newest = [one for one in find_attempts(top) if not one.superseded or one.folder == top]
    if not newest:
        raise _exit_for([], top)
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
        f"{top.path} {found}. Which one? Pass --name and --step, or one of these as DIR:\n  "
        + "\n  ".join(paths[-20:])
    )


def _exit_for(results: Sequence[Result], top: Folder) -> typer.Exit:
    if not results:
        display.tell(f"No evaluations under {top.path}. Give the root that the Writer was given.")
        return typer.Exit(UNFINISHED)
    states = {result.state for result in results}
    if "failed" in states:
        return typer.Exit(FAILED)
    scored = any(result.samples is not None for result in results)
    return typer.Exit(0 if scored and states <= {"complete", "superseded"} else UNFINISHED)
