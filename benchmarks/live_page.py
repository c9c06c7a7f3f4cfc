"""`watch --port`: how soon the page can be used, what an update sends, and how soon it comes."""

from __future__ import annotations

import gzip
import importlib
import json
import shutil
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import PROGRAMS, Bench, Row, in_child, spread
from writer import Writer

_SAMPLES, _CLASSES = 64, 4
_POLL_SECONDS, _SETTLE_SECONDS = 0.02, 10.0


def _write(root: Path, run: int, step: int, attempt: str = "a") -> None:
    rng = np.random.default_rng([run, step, *attempt.encode()])
    target, logits = np.arange(_SAMPLES) % _CLASSES, rng.normal(size=(_SAMPLES, _CLASSES))
    logits[np.arange(_SAMPLES), target] += step / 50
    options: dict[str, Any] = {"step": step, "attempt": attempt, "rank": 0, "world_size": 1}
    with Writer(root / f"trial-{run}", size=_SAMPLES, **options) as writer:
        writer.log(np.arange(_SAMPLES), logits=logits, target=target)


def write_sweep(root: Path, runs: int, steps: int) -> None:
    for run, step in np.ndindex(runs, steps):
        _write(root, run, step)


@contextmanager
def _serving(root: Path) -> Iterator[str]:
    """Yields the address. The daemon's results go to a file, for `_until_printed`."""
    flags = ["--json", "--no-predictions", "--port", "0"]
    command = [str(PROGRAMS / "aggregator"), "watch", str(root), *flags]
    with (
        (root / "printed").open("w") as printed,
        subprocess.Popen(command, stdout=printed, stderr=subprocess.PIPE) as process,
    ):
        assert process.stderr is not None
        try:
            yield process.stderr.readline().decode().split()[-1]
        finally:
            process.terminate()


def _until_printed(root: Path, count: int) -> None:
    while (root / "printed").read_bytes().count(b"\n") < count:
        time.sleep(1)


def _changes(address: str, token: str = "") -> tuple[Any, int]:
    """The answer, and the bytes of its body as a browser would get it."""
    request = urllib.request.Request(f"{address}api/changes?since={token}")
    request.add_header("Accept-Encoding", "gzip")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        body, is_packed = reply.read(), reply.headers["Content-Encoding"] == "gzip"
    return json.loads(gzip.decompress(body) if is_packed else body), len(body)


def _until_complete(address: str, count: int, token: str = "") -> str:
    """Follows the changes until so many evaluations are complete, and returns the last token."""
    complete: set[str] = set()
    while len(complete) < count:
        time.sleep(_POLL_SECONDS if count == 1 else 0.25)
        found, _ = _changes(address, token)
        token = found["token"]
        if errors := [one["error"] for one in found["changed"] if one["state"] == "failed"]:
            raise SystemExit(errors[0])
        complete.update(one["key"] for one in found["changed"] if one["state"] == "complete")
    return token


def _seconds_until_usable(browser: Any, address: str, runs: int) -> float:
    """From asking for the page until the table has every run, and a curve has been painted."""
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(120_000)
        began = time.perf_counter()
        page.goto(address, wait_until="commit")
        page.wait_for_function(
            """runs => document.querySelectorAll("#runs tbody tr").length === runs
                && document.querySelector("#trends .curve")""",
            arg=runs,
        )
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        return time.perf_counter() - began


def large_sweep(bench: Bench) -> Iterator[Row]:
    """Usable is from asking for the page, in a new context, until every run and curve is painted.

    A restart is from the line that gives the address to the first answer of `/api/changes`, and to
    the one that completes the list. Bytes are a body as it is sent, compressed if that helps.
    """
    runs, steps = bench.scaled(100, 2), bench.scaled(100, 2)
    what = f"live page, {runs} runs x {steps} steps"
    in_child(write_sweep, bench.folder, runs, steps)
    with _serving(bench.folder):
        _until_printed(bench.folder, runs * steps)
    with _serving(bench.folder) as address:
        began = time.perf_counter()
        _changes(address)
        answered = time.perf_counter() - began
        token = _until_complete(address, runs * steps)
        listed = time.perf_counter() - began
        yield Row(
            f"{what}: a restart", f"answers in {answered:.2g} s", "", f"all in {listed:.3g} s"
        )
        _until_printed(bench.folder, runs * steps)
        time.sleep(_SETTLE_SECONDS * bench.scale)  # it sets up its file events
        if shutil.which("chromium"):
            with importlib.import_module("tests.support.browser").chromium() as browser:
                _seconds_until_usable(browser, address, runs)  # the browser itself has to start
                seconds = [_seconds_until_usable(browser, address, runs) for _ in range(bench.runs)]
            yield Row(f"{what}: usable", spread(seconds, " s"), "", "")
        else:
            yield Row(f"{what}: usable", "not run", "", "it needs Chromium")
        _write(bench.folder, 0, steps)
        latest = _until_complete(address, 1, token)
        one, everything, none = (_changes(address, since)[1] for since in (token, "", latest))
    yield Row(
        f"{what}: one new step",
        f"{one:,} bytes",
        f"the first answer: {everything:,} bytes",
        f"no news: {none:,} bytes",
    )


def rerun(bench: Bench) -> Iterator[Row]:
    """From the new attempt's `close` until `/api/changes` has its metrics."""
    runs, steps, seconds = bench.scaled(20, 2), bench.scaled(30, 2), []
    in_child(write_sweep, bench.folder, runs, steps)
    with _serving(bench.folder) as address:
        token = _until_complete(address, runs * steps)
        for number in range(bench.runs):
            time.sleep(_SETTLE_SECONDS * bench.scale)
            _write(bench.folder, number % runs, steps // 4, attempt=f"b{number}")
            began = time.perf_counter()
            token = _until_complete(address, 1, token)
            seconds.append(time.perf_counter() - began)
    what = f"a rerun of an old step to the API, {runs} runs x {steps} steps"
    yield Row(what, spread(seconds, " s"), "", "")
