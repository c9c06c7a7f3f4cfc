"""`watch --port`: the live page, a read-only JSON API, `/healthz` and Prometheus' `/metrics`."""

from __future__ import annotations

import ipaddress
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import msgspec
import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from aggregator.analysis.breakdown import Breakdown
from aggregator.report.details import describe
from aggregator.report.live_comparisons import LiveComparisons
from aggregator.report.live_state import LiveState
from aggregator.report.page import render
from aggregator.settings import IN_THREADS, Settings
from writer.errors import InputError
from writer.format.result import Result
from writer.format.storage import Folder

_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


@contextmanager
def serving(
    top: Folder,
    host: str,
    port: int,
    settings: Settings,
    breakdown: Breakdown,
    stale_after: float,
    trouble: Callable[[], str | None],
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
    app = _application(top, LiveState(top, stale_after), settings, breakdown, hosts, trouble)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off"))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield f"http://{shown}:{port}/"
    finally:
        server.should_exit = True
        thread.join(1)


def _application(
    top: Folder,
    live_state: LiveState,
    settings: Settings,
    breakdown: Breakdown,
    hosts: list[str],
    trouble: Callable[[], str | None],
) -> Starlette:
    one_at_a_time = threading.Lock()

    def find(key: str) -> Result:
        if result := live_state.result(key):
            return result
        raise HTTPException(404, "There is no such evaluation. /api/evaluations lists their keys.")

    @lru_cache(maxsize=16)
    def details_of(key: str, signatures: str) -> dict[str, Any]:
        return describe(find(key), settings, IN_THREADS, breakdown)[0]

    def details(request: Request) -> Response:
        result = find(request.path_params["key"])
        if not result.has_numbers:
            raise HTTPException(409, result.error)
        with one_at_a_time:  # each reads every shard
            return _json(details_of(request.path_params["key"], repr(result.signatures)))

    comparisons = LiveComparisons(find, settings, breakdown.bootstrap)

    async def compare(request: Request) -> Response:
        return _json(await comparisons.answer(request))

    def page(request: Request) -> Response:
        return HTMLResponse(render({"title": top.name, "live": True}), headers=_HEADERS)

    async def health(request: Request) -> Response:
        why = trouble()
        return PlainTextResponse(f"{why or 'ok'}\n", 503 if why else 200)

    routes = [
        Route("/", page),
        Route("/healthz", health),
        Route("/metrics", lambda request: _prometheus(live_state.summaries())),
        Route("/api/evaluations", lambda request: _json(live_state.summaries())),
        Route(
            "/api/evaluations/{key}",
            lambda request: _json(find(request.path_params["key"]).to_dict()),
        ),
        Route("/api/evaluations/{key}/details", details),
        Route("/api/compare", compare),
    ]
    return Starlette(
        routes=routes, middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=hosts)]
    )


def _json(content: Any) -> Response:
    return Response(msgspec.json.encode(content), headers=_HEADERS, media_type="application/json")


def _prometheus(summaries: list[dict[str, Any]]) -> Response:
    """Exposes the latest step of each run and name, so that the series stay few."""
    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"gatherless_{name}", meaning, labels, registry=registry)

    states = gauge("evaluations", "Evaluations in each state.", "state")
    counts = Counter(one["state"] for one in summaries)
    for state in {"complete", "waiting", "failed", *counts}:
        states.labels(state).set(counts[state])
    values = gauge("metric", "Each metric at the latest complete step.", "run", "name", "metric")
    steps = gauge("step", "The latest complete step.", "run", "name")
    latest = {(one["run"], one["name"]): one for one in summaries if one["state"] == "complete"}
    for series, one in latest.items():
        steps.labels(*series).set(one["step"])
        for metric, value in one["metrics"].items():
            if value is not None:
                values.labels(*series, metric).set(value)
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
