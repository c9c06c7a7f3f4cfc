"""`watch --port`: the live page, a read-only JSON API, `/healthz` and Prometheus' `/metrics`."""

from __future__ import annotations

import asyncio
import ipaddress
import math
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from aggregator.analysis.breakdown import Breakdown
from aggregator.analysis.compare import compare
from aggregator.analysis.intervals import Bootstrap
from aggregator.report.answers import Answers, Latest
from aggregator.report.chart_library import chart_library
from aggregator.report.comparison import ComparisonView
from aggregator.report.details import describe, reason_for
from aggregator.report.listing import Listing
from aggregator.report.live_state import LiveState
from aggregator.report.page import render
from aggregator.report.scrape import prometheus_text
from aggregator.report.selection import selected_samples
from aggregator.report.summaries import key_of, version_of
from aggregator.report.task_table import choose_cells, describe_table
from aggregator.report.unfinished import against_baseline, latest_samples
from aggregator.settings import Execution, OnProgress, Settings
from aggregator.spilling.memory import Memory
from writer.errors import GatherlessError, InputError
from writer.format.messages import without_secrets
from writer.format.result import Result

_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
_SCRAPE_WAIT_SECONDS = 5.0  # Prometheus gives up after 10


@contextmanager
def serving(
    live_state: LiveState,
    host: str,
    port: int,
    settings: Settings,
    breakdown: Breakdown,
    trouble: Callable[[], str | None],
    memory: Memory,
) -> Iterator[str]:
    """Serves from a thread until the block ends. Yields the page's address."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Cannot listen on {host}:{port}: {error}. Choose another --port."
        ) from None
    address, port = listener.getsockname()[:2]
    shown = f"[{address}]" if ":" in address else address
    # On loopback, another name in Host means a web page that has rebound its own name to us.
    hosts = ["localhost", shown] if ipaddress.ip_address(address).is_loopback else ["*"]
    app = _application(live_state, settings, breakdown, hosts, trouble, memory)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off"))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    threading.Thread(target=_prepare_page, daemon=True).start()
    try:
        yield f"http://{shown}:{port}/"
    finally:
        server.should_exit = True
        thread.join(1)


def _prepare_page() -> None:
    with suppress(InputError):  # whoever asks for the page is told
        chart_library()


def _application(
    live_state: LiveState,
    settings: Settings,
    breakdown: Breakdown,
    hosts: list[str],
    trouble: Callable[[], str | None],
    memory: Memory,
) -> Starlette:
    # Comparisons and tables can take minutes, so they queue apart.
    answers, comparisons, tables = Answers(), Answers(), Answers()
    execution = Execution(memory=memory)
    listings, views = Latest[Listing](), Latest[ComparisonView]()

    def find(key: str) -> Result:
        try:
            if result := live_state.result(key):
                return result
        except OSError as error:
            raise HTTPException(503, f"It cannot be read just now: {error}") from None
        if live_state.is_loading:
            raise HTTPException(503, "The directory is still being read. Try again soon.")
        raise HTTPException(404, "There is no such evaluation. /api/evaluations lists their keys.")

    async def scored(request: Request) -> Result:
        result = await run_in_threadpool(find, request.path_params["key"])
        if not result.has_numbers:
            raise HTTPException(409, result.error)
        return result

    async def samples(request: Request) -> Response:
        result = await scored(request)
        query, start = _paged(request)
        key = key_of(result), version_of(result), *sorted(query.items())
        build = partial(selected_samples, result, settings, execution, query)
        with _refusing():
            return _json(
                await answers.get(request, key, lambda _: listings.get(key, build).page(start))
            )

    async def details(request: Request) -> Response:
        result = await scored(request)
        work = partial(describe, result, settings, execution, breakdown)
        return _json(await answers.get(request, [version_of(result)], lambda _: work()[0]))

    def side(request: Request, name: str) -> Result:
        if name not in request.query_params:
            raise HTTPException(400, "Name two evaluations, as in api/compare?a=KEY&b=KEY.")
        result = find(request.query_params[name])
        if result.error:
            raise HTTPException(409, f"{name.upper()} is {result.state}. {result.error}")
        return result

    async def comparison(request: Request) -> Response:
        a, b = [await run_in_threadpool(side, request, name) for name in "ab"]
        query, start = _paged(request)

        def pair(on_progress: OnProgress) -> ComparisonView:
            bootstrap = replace(breakdown.bootstrap or Bootstrap(), on_progress=on_progress)
            how = replace(execution, on_progress=on_progress)
            return ComparisonView(
                compare(a, b, settings, how, bootstrap, 0), bootstrap, breakdown.by
            )

        def work(on_progress: OnProgress) -> dict[str, Any]:
            key = key_of(a), key_of(b), version_of(a), version_of(b)
            try:
                view = views.get(key, partial(pair, on_progress))
                if "kind" not in query:
                    return view.describe()
            except Exception as error:
                raise HTTPException(409, f"They cannot be compared. {reason_for(error)}") from None
            with _refusing():
                return view.listing(query).page(start)

        return _json(await comparisons.get(request, map(version_of, (a, b)), work))

    async def table(request: Request) -> Response:
        baseline = request.query_params.get("baseline") or None
        summaries = [one.summary.fields for one in live_state.entries()]
        (versions, left_out), leading = choose_cells(summaries, baseline), live_state.leading()

        def work(on_progress: OnProgress) -> dict[str, Any]:
            how = replace(execution, on_progress=on_progress)
            with _refusing():
                results = [*filter(None, map(live_state.result, versions))]
                return describe_table(results, leading, baseline, settings, how)

        found = await tables.get(request, [*versions.items(), *leading.items()], work)
        return _json({"table": found, "left_out": left_out})

    async def against(request: Request) -> Response:
        baseline = await run_in_threadpool(side, request, "a")
        entry = live_state.entry(request.path_params["key"])
        if not (entry and (estimate := entry.summary.fields.get("estimate"))):
            raise HTTPException(409, "It has no estimate now.")

        def work(on_progress: OnProgress) -> dict[str, Any]:
            bootstrap = replace(breakdown.bootstrap or Bootstrap(), on_progress=on_progress)
            how = replace(execution, on_progress=on_progress)
            with _refusing():
                return against_baseline(baseline, entry.read_status(), settings, how, bootstrap)

        return _json(await comparisons.get(request, [version_of(baseline), repr(estimate)], work))

    def latest(request: Request) -> Response:
        result = find(request.path_params["key"])
        with _refusing():
            return _json(latest_samples(result, settings, execution))

    async def until_loaded(request: Request, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while live_state.is_loading and time.monotonic() < deadline:
            if await request.is_disconnected():
                return
            await asyncio.sleep(0.05)

    # These read no file, so slow requests that fill the thread pool cannot hold them up.
    async def evaluations(request: Request) -> Response:
        await until_loaded(request, math.inf)  # a list cannot say that it is incomplete
        return _json([one.summary.fields for one in live_state.entries()])

    async def changes(request: Request) -> Response:
        found = live_state.changes(request.query_params.get("since", ""))
        return _json({**found, "trouble": trouble()})

    async def metrics(request: Request) -> Response:
        await until_loaded(request, _SCRAPE_WAIT_SECONDS)
        text = await asyncio.to_thread(prometheus_text, live_state)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    def page(request: Request) -> Response:
        try:
            return HTMLResponse(
                render({"title": live_state.top.name, "live": True}), headers=_HEADERS
            )
        except InputError as error:
            raise HTTPException(500, str(error)) from None

    async def health(request: Request) -> Response:
        why = trouble()
        return PlainTextResponse(f"{why or 'ok'}\n", 503 if why else 200)

    routes = [
        Route("/", page),
        Route("/healthz", health),
        Route("/metrics", metrics),
        Route("/api/evaluations", evaluations),
        Route("/api/changes", changes),
        Route(
            "/api/evaluations/{key}",
            lambda request: _json(find(request.path_params["key"]).to_dict()),
        ),
        Route("/api/evaluations/{key}/details", details),
        Route("/api/evaluations/{key}/samples", samples),
        Route("/api/evaluations/{key}/against", against),
        Route("/api/evaluations/{key}/latest", latest),
        Route("/api/compare", comparison),
        Route("/api/table", table),
    ]
    middleware = [
        Middleware(TrustedHostMiddleware, allowed_hosts=hosts),
        Middleware(GZipMiddleware, compresslevel=3),
    ]
    return Starlette(routes=routes, middleware=middleware)


def _paged(request: Request) -> tuple[dict[str, str], int]:
    """Splits a query into what names a list, and where its page starts."""
    query = dict(request.query_params)
    if not re.fullmatch("[0-9]{1,15}", start := query.pop("start", "0")):
        raise HTTPException(400, "start= must be a whole number, from 0.")
    return query, int(start)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (GatherlessError, OSError) as error:
        status = 400 if isinstance(error, InputError) else 409
        raise HTTPException(status, without_secrets(str(error))) from None


def _json(content: Any) -> Response:
    return Response(msgspec.json.encode(content), headers=_HEADERS, media_type="application/json")
