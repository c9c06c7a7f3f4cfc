"""`aggregator watch`: how soon a result follows the last marker, and what idling costs."""

from __future__ import annotations

import json
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.measure import (
    PROGRAMS,
    Bench,
    Row,
    in_child,
    require_agreement,
    run_aggregator,
    spread,
)
from benchmarks.request_counter import counting_requests
from benchmarks.resume import s3_root
from benchmarks.scores import WIDE_CLASSES, WIDE_METRICS, wide_batches
from writer import Writer

_RANKS = 8


@contextmanager
def watching(
    root: Path | str, *flags: str, once_it_says: bytes = b""
) -> Iterator[tuple[int, Callable[[], Any]]]:
    """The daemon's pid, and a function that waits for its next result."""
    command = [
        str(PROGRAMS / "aggregator"),
        "watch",
        str(root),
        "--json",
        "--no-predictions",
        *flags,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        output, errors = process.stdout, process.stderr
        assert output is not None
        assert errors is not None
        next(line for line in errors if once_it_says in line)
        try:
            yield process.pid, lambda: json.loads(output.readline())
        finally:
            process.terminate()


def log_slowly(root: Path, size: int, seconds: float) -> None:
    writers = [
        Writer(root, size=size, rank=r, world_size=_RANKS, attempt="a") for r in range(_RANKS)
    ]
    steps = list(zip(*(wide_batches(size, rank, _RANKS) for rank in range(_RANKS)), strict=True))
    for step in steps:
        time.sleep(seconds / len(steps))
        for writer, (index, columns) in zip(writers, step, strict=True):
            writer.log(index, **columns)
    for writer in writers:
        writer.close()


def latency(bench: Bench) -> Iterator[Row]:
    """Both daemons follow one job each. The delay is between two files' time stamps."""
    size = bench.scaled(50_000, WIDE_CLASSES) + 1
    for label, metrics in (("", WIDE_METRICS), (", with AUROC", f"{WIDE_METRICS},auroc")):
        root = bench.folder / str(len(label))
        root.mkdir()
        with watching(root, "--metrics", metrics) as (_, next_result):
            in_child(log_slowly, root, size, 30 * bench.scale)
            watched = next_result()["metrics"]
        last_marker = max(file.stat().st_mtime for file in root.rglob("*.marker.json"))
        delay = next(root.rglob("metrics.json")).stat().st_mtime - last_marker
        cold = [run_aggregator(root, metrics) for _ in range(bench.runs)]
        require_agreement(watched, cold[0].output, 0)
        shares = [delay / run.seconds for run in cold]
        yield Row(
            f"last marker to metrics{label}",
            f"{delay:.3f} s",
            f"a cold run: {statistics.median(run.seconds for run in cold):.3g} s",
            spread(shares, " of it"),
        )


def write_one(root: Path | str, step: int) -> None:
    with Writer(root, size=1, step=step, rank=0, world_size=1) as writer:
        writer.log([0], loss=[float(step)])


def write_finished(root: Path, count: int) -> None:
    for number in range(count):
        write_one(root / f"run-{number // 100}", number % 100)


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def idle(bench: Bench) -> Iterator[Row]:
    count, seconds = bench.scaled(10_000), max(1, 20 * bench.scale)
    in_child(write_finished, bench.folder, count)
    with watching(bench.folder) as (pid, next_result):
        for _ in range(count):
            next_result()
        time.sleep(seconds / 2)  # it sets up its file events, and notices its own writes
        before = cpu_seconds(pid)
        time.sleep(seconds)
        percent = 100 * (cpu_seconds(pid) - before) / seconds
        delays = []
        for step in range(100, 100 + bench.runs):
            write_one(bench.folder / "run-0", step)
            began = time.perf_counter()
            require_agreement(next_result()["metrics"], {"mean:loss": step}, 0)
            delays.append(time.perf_counter() - began)
    result = f"{percent:.2f}% of a core; a new one in {spread(delays, ' s')}"
    yield Row(f"idle `watch`, {count:,} evaluations", "", "", result)


def idle_in_a_bucket(bench: Bench) -> Iterator[Row]:
    """Counts requests from a minute after the last result.

    The rerun is one trial, and takes up to 10 s more if it just misses a listing.
    """
    count, minute = bench.scaled(500), 60 * bench.scale
    what = f"idle `watch`, {count:,} evaluations on S3"
    if not shutil.which("weed"):
        yield Row(what, "not run", "", "it needs SeaweedFS's `weed`")
        return
    with s3_root(bench.folder) as top, ExitStack() as stack:
        for number in range(count):
            write_one(f"{top}/run-{number // 25}", number % 25)
        times = stack.enter_context(counting_requests())
        _, next_result = stack.enter_context(watching(top))
        for _ in range(count):
            next_result()
        time.sleep(minute)  # it asks more often for a while after any news
        before = len(times)
        time.sleep(2 * minute)
        rate = (len(times) - before) / (2 * bench.scale)
        write_one(f"{top}/run-0", 0)
        began = time.perf_counter()
        require_agreement(next_result()["metrics"], {"mean:loss": 0}, 0)
        delay = time.perf_counter() - began
    yield Row(what, "", "", f"{rate:.3g} requests a minute; a rerun in {delay:.2g} s")
