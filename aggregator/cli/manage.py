"""The commands that score nothing: `status`, `clean` and `metrics`."""

from __future__ import annotations

from typing import Annotated

import typer
from typer import Option

from aggregator.cli import display, options
from aggregator.cli.exit_status import exit_for
from aggregator.custom.importing import entry_points
from aggregator.directory.liveness import STALE_AFTER_SECONDS
from aggregator.metrics.column_totals import COLUMN_METRICS
from aggregator.metrics.registry import all_metrics
from aggregator.results.clean import Kept, plan_cleaning
from aggregator.results.removal import Removal, carry_out
from aggregator.results.status import read_all_statuses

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
    for found in read_all_statuses(top, stale_after, everything=everything):
        result = found.result()
        display.show_status(result, found.activity.ranks, as_json=as_json)
        if health and result.health and not as_json:
            display.show_health(result)
        results.append(result)
    raise exit_for(results, top)


@app.command()
def clean(
    directory: options.Directory,
    keep_last: options.KeepLast = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    superseded: Annotated[
        bool, Option("--superseded", help="Remove finished attempts that are superseded, too.")
    ] = False,
    resumable: Annotated[
        bool, Option("--resumable", help="Remove silent work that could be resumed, too.")
    ] = False,
    stale_after: options.StaleAfter = STALE_AFTER_SECONDS,
) -> None:
    """Remove attempts that never finished, and with --keep-last old steps' samples."""
    top = options.folder_at(directory)
    if not (statuses := read_all_statuses(top, stale_after, everything=True)):
        raise exit_for([], top)
    plan = list(plan_cleaning(statuses, keep_last, superseded=superseded, resumable=resumable))
    removals = [one for one in plan if isinstance(one, Removal)]
    if not dry_run:
        carry_out(removals)
    for removal in removals:
        what = "the samples of" if removal.reason == "old" else f"the {removal.reason} attempt"
        verb = "Would remove" if dry_run else "Removed"
        display.show_line(f"{verb} {what} {removal.folder.path} ({len(removal.files):,} files)")
    touched = {removal.folder for removal in removals}
    for kept in plan:
        if isinstance(kept, Kept) and kept.folder not in touched:
            display.show_line(f"Kept {kept.folder.path}: {kept.why}")
    if not removals:
        display.show_line("Nothing to remove.")


@app.command("metrics")
def list_metrics() -> None:
    """List the metrics, with their tasks and options."""
    rows = [display.describe_metric(metric) for metric in all_metrics()]
    rows += [(f"{name}:COLUMN", "any", "", one.summary) for name, one in COLUMN_METRICS.items()]
    rows += [(name, "any", "", f"From {point.value}") for name, point in entry_points().items()]
    display.show_columns(("metric", "tasks", "options", "what it is"), rows)
