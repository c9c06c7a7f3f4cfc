"""The commands that score nothing: `status`, `clean` and `metrics`."""

from __future__ import annotations

from typing import Annotated

import typer
from typer import Option

from aggregator import api
from aggregator.cli import display, options
from aggregator.cli.exit_status import exit_for
from aggregator.directory.discovery import find_attempts
from aggregator.directory.liveness import STALE_AFTER_SECONDS, Liveness
from aggregator.metrics.column_totals import COLUMN_METRICS
from aggregator.metrics.registry import METRICS
from aggregator.planning.custom import entry_points
from aggregator.results.clean import plan_removals
from aggregator.results.process import inspect

app = typer.Typer()


@app.command()
def status(
    directory: options.Directory,
    as_json: options.Json = False,
    everything: options.All = False,
    health: Annotated[bool, Option("--health", help="Show where each rank's time went.")] = False,
    stale_after: options.StaleAfter = STALE_AFTER_SECONDS,
    output: options.Output = None,
) -> None:
    """Show each evaluation's state, and each unfinished rank's host and progress."""
    top, results = options.folder_at(directory, output), []
    liveness = Liveness(stale_after, use_stamps=True)
    liveness.confirm(one for one in find_attempts(top) if everything or not one.superseded)
    for attempt in find_attempts(top):
        for found in api.shown([inspect(attempt)], top, everything=everything):
            result, unfinished = liveness.judge(attempt, found)
            display.show_status(result, unfinished, as_json=as_json)
            if health and result.health and not as_json:
                display.show_health(result)
            results.append(result)
    raise exit_for(results, top)


@app.command()
def clean(
    directory: options.Directory,
    keep_last: options.KeepLast = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    stale_after: options.StaleAfter = STALE_AFTER_SECONDS,
) -> None:
    """Remove superseded and abandoned attempts, and with --keep-last old steps' samples."""
    top, liveness = options.folder_at(directory), Liveness(stale_after, use_stamps=True)
    if not (attempts := find_attempts(top)):
        raise exit_for([], top)
    liveness.confirm(attempts)
    removals = list(plan_removals(find_attempts(top), keep_last, liveness))
    for removal in removals:
        if not dry_run:
            removal.carry_out()
        what = "the samples of" if removal.reason == "old" else f"the {removal.reason} attempt"
        verb = "Would remove" if dry_run else "Removed"
        display.show_line(f"{verb} {what} {removal.folder.path} ({len(removal.files):,} files)")
    if not removals:
        display.show_line("Nothing to remove.")


@app.command("metrics")
def list_metrics() -> None:
    """List the metrics, with their tasks and options."""
    rows = [display.describe_metric(metric) for metric in METRICS]
    rows += [(f"{name}:COLUMN", "any", "", one.summary) for name, one in COLUMN_METRICS.items()]
    rows += [(name, "any", "", f"From {point.value}") for name, point in entry_points().items()]
    display.show_columns(("metric", "tasks", "options", "what it is"), rows)
