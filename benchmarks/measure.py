"""Times whole processes, and turns the timings into rows of the table."""

from __future__ import annotations

import json
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PROGRAMS = Path(sys.executable).parent


@dataclass(frozen=True)
class Bench:
    """`scale` shrinks the work, for a quick check that the benchmarks still run."""

    folder: Path
    runs: int
    scale: float

    def scaled(self, count: int, at_least: int = 1) -> int:
        return max(at_least, round(count * self.scale))


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mib: float
    output: Any


@dataclass(frozen=True)
class Row:
    what: str
    ours: str
    peer: str
    result: str

    def __str__(self) -> str:
        return f"| {self.what} | {self.ours} | {self.peer} | {self.result} |"


def run_process(
    command: Sequence[object],
    env: Mapping[str, str] | None = None,
    parse: Callable[[bytes], Any] = json.loads,
) -> Run:
    """The output is the last line that the process prints, parsed."""
    began = time.perf_counter()
    arguments, environment = list(map(str, command)), {**os.environ, **(env or {})}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout is not None
        lines = process.stdout.read().splitlines()
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{' '.join(arguments)} exited with {process.returncode}: {lines[-1:]}")
    return Run(seconds, usage.ru_maxrss / 1024, parse(b"".join(lines[-1:])))


def run_module(module: str, *arguments: object) -> Run:
    return run_process([sys.executable, "-m", f"benchmarks.{module}", *arguments])


def forget_results(root: Path) -> None:
    for name in ("metrics.json", "predictions.parquet"):
        for file in root.rglob(name):
            file.unlink()


def run_aggregator(
    root: Path,
    metrics: str | None,
    *more: str,
    predictions: bool = False,
    env: Mapping[str, str] | None = None,
) -> Run:
    forget_results(root)
    flags = ["--json", *(["--metrics", metrics] if metrics else [])]
    flags += [] if predictions else ["--no-predictions"]
    run = run_process([PROGRAMS / "aggregator", "run", root, *flags, *more], env)
    return Run(run.seconds, run.peak_mib, run.output["metrics"])


def in_child(function: Callable[..., None], *arguments: object) -> None:
    """Linux counts a parent's memory in its children's peak, so data is made elsewhere."""
    child = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    child.start()
    child.join()
    if child.exitcode:
        raise SystemExit(f"{function.__name__} failed.")
    os.sync()


def require_agreement(
    ours: Mapping[str, float], peer: Mapping[str, float], tolerance: float
) -> None:
    if not peer:
        raise SystemExit("The peer gave no answer.")
    for name, value in peer.items():
        if not math.isclose(ours[name], value, rel_tol=tolerance, abs_tol=tolerance):
            raise SystemExit(f"The answers differ on {name}: {ours[name]} against {value}.")


def spread(values: Sequence[float], unit: str = "") -> str:
    """The median, then the lowest and highest."""
    low, middle, high = (_figure(v) for v in (min(values), statistics.median(values), max(values)))
    return f"{middle}{unit} ({low} to {high})" if len(values) > 1 else f"{middle}{unit}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def summary(runs: Sequence[Run]) -> str:
    seconds = statistics.median(run.seconds for run in runs)
    return f"{_figure(seconds)} s, {max(run.peak_mib for run in runs):,.0f} MiB"


def race(
    what: str,
    ours: Callable[[], Run],
    peer_name: str,
    peer: Callable[[], Run],
    *,
    runs: int,
    peer_runs: int | None = None,
    tolerance: float = 1e-9,
) -> Row:
    """Takes turns, so that a noisy moment hits both. A slow peer may run fewer times."""
    our_runs, their_runs = [], []
    for number in range(runs):
        our_runs.append(ours())
        if number < (peer_runs or runs):
            their_runs.append(peer())
        require_agreement(our_runs[-1].output, their_runs[-1].output, tolerance)
    ratios = [
        their_runs[n % len(their_runs)].seconds / run.seconds for n, run in enumerate(our_runs)
    ]
    return Row(what, summary(our_runs), f"{peer_name}: {summary(their_runs)}", spread(ratios, "x"))


def resampling(what: str, run: Callable[..., Run], resamples: int, runs: int) -> Row:
    """Times `--ci` against a plain run. `run` takes further flags."""
    turns = [(run("--ci", f"--resamples={resamples}"), run()) for _ in range(runs)]
    resampled, plain = zip(*turns, strict=True)
    require_agreement(resampled[-1].output, plain[-1].output, 0)
    ratios = spread([one.seconds / other.seconds for one, other in turns], "x the time")
    against = f"a plain run: {summary(plain)}"
    return Row(f"{resamples:,} resamples of {what}", summary(resampled), against, ratios)
