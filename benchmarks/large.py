"""Evaluations that exceed `--memory`, on one machine and on Ray."""

from __future__ import annotations

import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.measure import (
    Bench,
    Row,
    in_child,
    race,
    require_agreement,
    run_aggregator,
    run_module,
    spread,
    summary,
)
from benchmarks.scores import TALL_METRICS, write_scores

_CLUSTER_SCRIPT = Path(__file__).parents[1] / "tests/support/ray_cluster.py"
_UNCAPPED = "--memory=1TiB"
_DISK_BYTES_PER_ROW = 50  # the shards, and the most that is spilled


def _limit(bench: Bench, mib: int) -> str:
    return f"--memory={bench.scaled(mib)}MiB"


def capped(bench: Bench) -> Iterator[Row]:
    """No limit is `--memory 1TiB`. DuckDB runs once, with its own `memory_limit`."""
    size = bench.scaled(100_000_000) + 3
    in_child(write_scores, bench.folder, "tall", size)
    run, what = partial(run_aggregator, bench.folder, TALL_METRICS), f"tall, {size:,} in 2 GiB"
    for label, merged in (("", False), (", with the merged file", True)):
        turns = [
            [run(flag, predictions=merged) for flag in (_limit(bench, 2048), _UNCAPPED)]
            for _ in range(bench.runs)
        ]
        limited, free = zip(*turns, strict=True)
        require_agreement(limited[-1].output, free[-1].output, 0)
        ratios = spread([one.seconds / other.seconds for one, other in turns], "x the time")
        yield Row(what + label, summary(limited), f"no limit: {summary(free)}", ratios)
    ours = partial(run, _limit(bench, 2048))
    peer = partial(run_module, "peers.tables", "duckdb", bench.folder, "2GiB")
    yield race(what, ours, "DuckDB in 2 GiB", peer, runs=bench.runs, peer_runs=1)


@contextmanager
def _two_ray_nodes(folder: Path, store_mib: int) -> Iterator[dict[str, str]]:
    """Gives the environment in which a command finds the cluster."""
    with importlib.import_module("tests.support.ray_environment").ray_environment(
        folder
    ) as settings:
        command, pipe = [sys.executable, str(_CLUSTER_SCRIPT), str(store_mib)], subprocess.PIPE
        env = {**os.environ, **settings}
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, text=True) as cluster:
            assert cluster.stdout is not None
            yield {**settings, "RAY_ADDRESS": cluster.stdout.readline().strip()}


def on_ray(bench: Bench) -> Iterator[Row]:
    """The driver's memory includes the pages of Ray's object store that it has read."""
    size, root = bench.scaled(100_000_000) + 3, bench.folder / "evals"
    in_child(write_scores, root, "tall", size)
    run = partial(run_aggregator, root, TALL_METRICS)
    threads = {merged: run(_limit(bench, 2048), predictions=merged) for merged in (False, True)}
    with _two_ray_nodes(bench.folder, bench.scaled(2048, 100)) as env:
        for label, merged in (("", False), (", with the merged file", True)):
            driver = run("--engine=ray", predictions=merged, env=env)
            require_agreement(driver.output, threads[merged].output, 0)
            yield Row(
                f"tall, {size:,} on two Ray nodes{label}",
                f"{summary([driver])} in the driver",
                f"threads in 2 GiB: {summary([threads[merged]])}",
                "the same bits",
            )


@contextmanager
def _disk_use(folder: str) -> Iterator[list[int]]:
    """Collects how far the disk's free space falls, since spilled files have no names."""
    before, found, done = shutil.disk_usage(folder).free, [0], threading.Event()

    def look() -> None:
        while not done.wait(0.2):
            found.append(before - shutil.disk_usage(folder).free)

    threading.Thread(target=look, daemon=True).start()
    try:
        yield found
    finally:
        done.set()


def billion(bench: Bench) -> Iterator[Row]:
    """Takes as many rows as fit on the disk, and checks them by a count that reads no shard."""
    most = shutil.disk_usage(bench.folder).free // _DISK_BYTES_PER_ROW
    size = min(bench.scaled(1_000_000_000), most) + 3
    in_child(write_scores, bench.folder, "tall", size, 64)
    stored = sum(file.stat().st_size for file in bench.folder.rglob("*.parquet"))
    with tempfile.TemporaryDirectory(dir=bench.folder) as spill, _disk_use(spill) as used:
        run = run_aggregator(bench.folder, TALL_METRICS, _limit(bench, 8192), env={"TMPDIR": spill})
    require_agreement(run.output, run_module("peers.counting", size).output, 1e-9)
    disk = f"shards: {stored / 1e9:.3g} GB; spilled: {max(used) / 1e9:.3g} GB"
    yield Row(f"tall, {size:,} from 64 ranks in 8 GiB", summary([run]), "", disk)
