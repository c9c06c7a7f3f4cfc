"""The commands that aggregate: `run` and `watch`."""

from __future__ import annotations

import signal
import sys
from contextlib import suppress
from typing import Annotated

import typer
from typer import Option

from aggregator import api
from aggregator.cli import display, options
from aggregator.cli.exit_status import FELL_SHORT, exit_for
from aggregator.cli.requirements import Requirement, unmet
from aggregator.directory.liveness import STALE_AFTER_SECONDS
from aggregator.results.unused_config import unused_config
from aggregator.settings import ignore_progress
from aggregator.sidecar.parent_job import ParentJob
from writer.errors import InputError
from writer.storage.buckets.limits import stop_waiting

app = typer.Typer()


@app.command()
@options.expanded
def run(
    given: options.RunOptions,
    directory: options.Directory,
    wait: Annotated[
        float, Option(min=0, metavar="SECONDS", help="Wait this long for unfinished ranks.")
    ] = 0,
    require: Annotated[
        list[str] | None,
        Option(metavar="BOUND", help='Exit with 4 unless the last step meets it: "auroc>=0.95".'),
    ] = None,
) -> None:
    """Aggregate what is there, and exit."""
    requirements = [Requirement.parse(text) for text in require or ()]
    top = options.folder_at(directory, given.output)
    with display.progress_bar() as bar:
        settings, execution = given.settings(), given.execution(bar)
        found = api.run_when_finished(top, settings, execution, wait)
        results = api.shown(found, everything=given.everything)
        results = given.breakdown(bar).of_all(results, settings, execution)
    for warning in unused_config(settings.config, found):
        display.tell(f"warning: {warning}")
    for result in results:
        display.show_result(result, as_json=given.as_json)
    shortfalls, status = list(unmet(requirements, results, top)), exit_for(results, top)
    for line in shortfalls:
        display.tell(line)
    raise typer.Exit(status.exit_code or (FELL_SHORT if shortfalls else 0))


@app.command()
@options.expanded
def watch(
    given: options.WatchOptions,
    directory: options.Directory,
    stale_after: options.StaleAfter = STALE_AFTER_SECONDS,
    keep_last: options.KeepLast = None,
    port: Annotated[
        int | None, Option(min=0, max=65535, help="Serve the live page and its API here.")
    ] = None,
    host: Annotated[str, Option(help="The address to serve on. There is no login.")] = "127.0.0.1",
    until_input_ends: Annotated[bool, Option("--until-input-ends", hidden=True)] = False,
    **sinks: str | None,
) -> None:
    """Aggregate each evaluation as it completes, until stopped."""
    if given.output and keep_last is not None:
        raise InputError("With --output the root is only read, so --keep-last cannot apply.")
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    from aggregator.cli.watching import watch_until_stopped

    with suppress(KeyboardInterrupt), display.progress_bar() as bar:
        top = options.folder_at(directory, given.output)
        watch_until_stopped(
            given.context,
            top,
            given.settings(),
            given.execution(bar),
            given.breakdown(ignore_progress),
            job=ParentJob(sys.stdin, metric_timeout=given.metric_timeout)
            if until_input_ends
            else None,
            address=None if port is None else (host, port),
            sinks=sinks,
            stale_after=stale_after,
            keep_last=keep_last,
            everything=given.everything,
            as_json=given.as_json,
        )


def _interrupt(*_: object) -> None:
    stop_waiting()
    raise KeyboardInterrupt
