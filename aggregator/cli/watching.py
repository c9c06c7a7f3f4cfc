"""Joins the parts of `aggregator watch`: the daemon, the live page, the sinks and the display."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing

import typer

from aggregator import api
from aggregator.analysis.breakdown import Breakdown
from aggregator.cli import display
from aggregator.report import require_extra
from aggregator.report.live_state import LiveState
from aggregator.settings import Execution, Settings
from aggregator.sidecar.parent_job import ParentJob
from aggregator.sinks import sending
from aggregator.watch.estimates import Estimates
from aggregator.watch.jobs import Jobs
from aggregator.watch.watcher import Watcher
from writer.format.result import Result
from writer.storage.folder import Folder

_CANCEL_SECONDS = 1.5


def watch_until_stopped(
    context: typer.Context,
    top: Folder,
    settings: Settings,
    execution: Execution,
    breakdown: Breakdown,
    *,
    job: ParentJob | None,
    address: tuple[str, int] | None,
    sinks: Mapping[str, str | None],
    stale_after: float,
    keep_last: int | None,
    everything: bool,
    as_json: bool,
) -> None:
    """Scores, sends and shows each result, until `job` has ended or a signal comes."""
    jobs, bar = Jobs(), execution.on_progress

    def on_progress(activity: str, done: int, total: int) -> None:
        jobs.raise_if_cancelled()
        bar(activity, done, total)

    def show(result: Result, settings: Settings) -> None:
        display.show_result(breakdown.of(result, settings, execution), as_json=as_json)

    execution = dataclasses.replace(execution, on_progress=on_progress)
    if job:
        context.call_on_close(job.objects.close)
    live_state = LiveState(top, settings)

    def on_estimate(result: Result) -> None:
        display.tell_estimate(result)
        live_state.put_estimate(result)

    quietly = dataclasses.replace(execution, on_progress=lambda *_: jobs.raise_if_cancelled())
    estimates = Estimates(settings, quietly, on_estimate)

    def on_advance(result: Result) -> None:
        display.tell_advance(result)
        if not job:  # its cores are the job's
            estimates.note_advance(result)

    watcher = Watcher(
        top,
        settings,
        execution,
        stale_after=stale_after,
        keep_last=keep_last,
        jobs=jobs,
        parent=job,
        on_advance=on_advance,
        page=live_state if address else None,
    )
    # Slices and intervals can take long, so they are worked out beside the scoring.
    analysis, analysing = ThreadPoolExecutor(1), deque[Future[None]]()
    try:
        with ExitStack() as stack:
            stack.enter_context(estimates)
            served_at = ""
            if address:
                require_extra()
                from aggregator.report.server import serving

                server = serving(
                    live_state, *address, settings, breakdown, watcher.trouble, execution.memory
                )
                served_at = f" at {stack.enter_context(server)}"
            send = stack.enter_context(sending(sinks, top, display.tell))
            display.tell(f"Watching {top.path}{served_at}")

            def deliver(result: Result, settings: Settings) -> Future[None] | None:
                send(result)
                while analysing and analysing[0].done():
                    analysing.popleft().result()
                if not api.shown([result], everything=everything):
                    return None
                if job and not job.owns(result.folder):  # it would pass for one of the job's
                    return None
                if breakdown.by or breakdown.bootstrap:
                    analysing.append(analysis.submit(show, result, settings))
                    return analysing[-1]
                show(result, settings)
                return None

            if job:
                job.wait_for_first_message()
            for result in stack.enter_context(closing(watcher.follow())):
                if job:
                    job.deliver(result, settings, deliver)
                else:
                    deliver(result, settings)
            for future in analysing:
                future.result()
    except KeyboardInterrupt:
        context.close()  # it ends the processes of users' metrics
        analysis.shutdown(wait=False, cancel_futures=True)
        has_ended = jobs.cancel(_CANCEL_SECONDS)
        # Python would wait for every thread, and one may be in a long call or on a dead disk.
        if not has_ended or address or not all(future.done() for future in analysing):
            bar("", 0, 0)  # it shows the cursor again
            sys.stderr.flush()
            os._exit(0)
