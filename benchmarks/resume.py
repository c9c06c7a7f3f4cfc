"""Resumable evaluations: how evenly work is shared, what a kill loses, and what the loop pays."""

from __future__ import annotations

import importlib
import os
import random
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.jobs import sleeping_workers as workers
from benchmarks.measure import Bench, Row, require_agreement, run_aggregator, spread
from writer import Writer

WORKERS, BATCH = 8, 2


def uneven(bench: Bench) -> Iterator[Row]:
    """From the first fork to the last exit. The ideal share ignores that a batch is indivisible."""
    costs = [0.05] * bench.scaled(1450, 16)
    ideal = sum(costs) / (WORKERS - 1 + 1 / 4)
    yield _race(bench, "8 workers, one 4 times slower", costs, 4, ideal)
    draw = random.Random(0)
    costs = [min(3, 0.02 * draw.paretovariate(1.2)) for _ in range(bench.scaled(1200, 16))]
    longest = max(sum(costs[at : at + BATCH]) for at in range(0, len(costs), BATCH))
    what = f"8 workers, heavy-tailed costs, the longest batch {longest:.1f} s"
    yield _race(bench, what, costs, 1, sum(costs) / WORKERS)


def _race(bench: Bench, what: str, costs: Sequence[float], slowdown: float, ideal: float) -> Row:
    from torch.utils.data import BatchSampler, DistributedSampler

    size, root = len(costs), bench.folder / "evals"

    def costs_of(worker: int) -> Sequence[float]:
        return costs if worker else [slowdown * cost for cost in costs]

    def shared(worker: int) -> None:
        with Writer(root, size=size, resume="bench") as writer:
            batches = writer.remaining(range(size), batch_size=BATCH)
            workers.evaluate(writer, batches, costs_of(worker))

    def split(rank: int) -> None:
        sampler = DistributedSampler[int](costs, WORKERS, rank, shuffle=False)  # type: ignore[arg-type]
        with Writer(root, size=size, rank=rank, world_size=WORKERS, attempt="a") as writer:
            workers.evaluate(writer, BatchSampler(sampler, BATCH, False), costs_of(rank))

    seconds = []
    for work in [shared] * bench.runs + [split]:
        seconds.append(workers.seconds_for(WORKERS, work))
        found = run_aggregator(root, "mean:value").output
        require_agreement(found, {"mean:value": (size - 1) / 2}, 1e-12)
        shutil.rmtree(root)
    *ours, theirs = seconds
    return Row(
        what,
        spread(ours, " s"),
        f"`DistributedSampler`: {theirs:.1f} s; the ideal share: {ideal:.1f} s",
        f"{spread([theirs / one for one in ours], 'x')}; "
        f"{spread([100 * (one / ideal - 1) for one in ours], '%')} over the ideal",
    )


def lost_to_a_kill(bench: Bench) -> Iterator[Row]:
    size, commit_seconds, lost = 20_000, max(0.2, 2 * bench.scale), []
    for run in range(bench.runs):
        root = bench.folder / str(run)
        journals = [bench.folder / f"{run}-{worker}.txt" for worker in range(WORKERS)]
        work = partial(_log_and_tell, root, size, commit_seconds, journals)
        running = workers.start(WORKERS, work)
        while not all(map(Path.exists, journals)) and all(one.is_alive() for one in running):
            time.sleep(0.05)
        time.sleep(max(0.1, 3 * bench.scale))
        killed_at = []
        for process in running:  # at moments spread over a whole interval between commits
            time.sleep(commit_seconds / WORKERS + 0.02 * run)
            process.kill()
            killed_at.append(time.monotonic())
            process.join()
        with Writer(root, size=size, resume="bench") as writer:
            for journal, end in zip(journals, killed_at, strict=True):
                logged = (line.split() for line in journal.read_text().splitlines())
                times = [float(at) for first, at in logged if int(first) not in writer.done]
                lost.append(end - min(times, default=end))
    yield Row(
        "logged work that a worker loses to SIGKILL",
        spread(lost, " s"),
        f"`commit_seconds`: {commit_seconds:g} s",
        f"at most {max(lost) / commit_seconds:.2f} of it, in {len(lost)} kills",
    )


def _log_and_tell(root: Path, size: int, seconds: float, journals: list[Path], worker: int) -> None:
    workers.log_and_tell(root, size, seconds, journals[worker])


def held_time(bench: Bench) -> Iterator[Row]:
    """Counts all but the sleep, with the first claim, the last commit and the seal."""
    yield _held(bench, "a disk", str(bench.folder / "evals"))
    if not shutil.which("weed"):
        yield Row("loop held with `resume=`, on S3", "not run", "", "it needs SeaweedFS's `weed`")
        return
    with s3_root(bench.folder) as root:
        yield _held(bench, "S3", root)


def _held(bench: Bench, where: str, root: str) -> Row:
    size, shares, around = 32 * bench.scaled(200), [], []
    for run in range(bench.runs):
        opening, slept = time.perf_counter(), 0.0
        with Writer(root, size=size, step=run, resume="bench") as writer:
            began = time.perf_counter()
            for ids in writer.remaining(range(size), batch_size=32):
                before = time.perf_counter()
                time.sleep(0.1)
                slept += time.perf_counter() - before
                writer.log(ids, pred=["forty-two"] * len(ids), target=["42"] * len(ids))
            looped = time.perf_counter() - began
        shares.append(100 * (looped - slept) / looped)
        around.append(1000 * (time.perf_counter() - opening - looped))
    what = f"loop held by `remaining` and `log`, batches of 100 ms, on {where}"
    return Row(what, spread(shares, "%"), "", f"opening and closing: {spread(around, ' ms')}")


@contextmanager
def s3_root(folder: Path) -> Iterator[str]:
    (folder / "s3").mkdir()
    server = importlib.import_module("tests.support.s3_server").S3Server(folder / "s3")
    server.start()
    try:
        server.create_bucket("bench")
        with mock.patch.dict(os.environ, server.environment):
            Writer("s3://bench/warm-up", size=0, resume="bench").close()
            yield "s3://bench/evals"
    finally:
        server.kill()
