"""`watch --port`: the live page, a read-only JSON API, `/healthz` and Prometheus' `/metrics`."""

from __future__ import annotations

import asyncio
import ipaddress
import math
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import msgspec
import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from aggregator.analysis.breakdown import Breakdown
from aggregator.report.answers import Answers
from aggregator.report.chart_library import chart_library
from aggregator.report.details import describe
from aggregator.report.live_comparisons import LiveComparisons
from aggregator.report.live_state import LiveState
from aggregator.report.page import render
from aggregator.report.scrape import prometheus_text
from aggregator.report.selection import selected_samples
from aggregator.settings import Execution, Settings
from aggregator.spilling.memory import Memory
from writer.errors import EvaluationFailed, InputError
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
    answers, execution = Answers(), Execution(memory=memory)

    def find(key: str) -> Result:
        try:
            if result := live_state.result(key):
                return result
        except OSError as error:
            raise HTTPException(503, f"It cannot be read just now: {error}") from None
        if live_state.is_loading:
            raise HTTPException(503, "The directory is still being read. Try again soon.")
        raise HTTPException(404, "There is no such evaluation. /api/evaluations lists their keys.")

    def scored(request: Request) -> Result:
        result = find(request.path_params["key"])
        if not result.has_numbers:
            raise HTTPException(409, result.error)
        return result

    def samples(request: Request) -> Response:
        result, query = scored(request), dict(request.query_params)
        work = partial(selected_samples, result, settings, execution, query)
        try:
            return _json(answers.get(frozenset(query.items()), [result], work))
        except (InputError, EvaluationFailed) as error:
            raise HTTPException(400 if isinstance(error, InputError) else 409, str(error)) from None

    def details(request: Request) -> Response:
        result = scored(request)
        return _json(
            answers.get(
                "details", [result], lambda: describe(result, settings, execution, breakdown)[0]
            )
        )

    async def until_loaded(request: Request, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while live_state.is_loading and time.monotonic() < deadline:
            if await request.is_disconnected():
                return
            await asyncio.sleep(0.05)

    # These read no file, so they need none of the threads that slow requests may all be holding.
    async def evaluations(request: Request) -> Response:
        await until_loaded(request, math.inf)  # a list cannot say that it is incomplete
        return _json([one.summary for one in live_state.entries()])

    async def changes(request: Request) -> Response:
        found = live_state.changes(request.query_params.get("since", ""))
        return _json({**found, "trouble": trouble()})

    async def metrics(request: Request) -> Response:
        await until_loaded(request, _SCRAPE_WAIT_SECONDS)
        text = await asyncio.to_thread(prometheus_text, live_state)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    comparisons = LiveComparisons(find, settings, breakdown.bootstrap, memory)

    async def compare(request: Request) -> Response:
        return _json(await comparisons.answer(request))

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
        Route("/api/compare", compare),
    ]
    middleware = [
        Middleware(TrustedHostMiddleware, allowed_hosts=hosts),
        Middleware(GZipMiddleware, compresslevel=3),
    ]
    return Starlette(routes=routes, middleware=middleware)


def _json(content: Any) -> Response:
    return Response(msgspec.json.encode(content), headers=_HEADERS, media_type="application/json")
