"""A day of 1,024 workers: reopening it, watching it, sealing it and scoring it."""

from __future__ import annotations

import itertools
import json
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from pathlib import Path

import msgspec

from benchmarks.daemon import cpu_seconds, watching
from benchmarks.day_files import METRIC, Day, write_day
from benchmarks.measure import (
    Bench,
    Row,
    Run,
    in_child,
    require_agreement,
    run_aggregator,
    run_module,
    spread,
    summary,
)
from writer.format import paths
from writer.format.records import read_record, replace_record
from writer.format.resumable.records import Heartbeat
from writer.storage.folder import Folder

_WORKERS, _COMMITS = 1024, 3200


def with_integer_ids(bench: Bench) -> Iterator[Row]:
    day = Day(bench.scaled(_WORKERS, 4), bench.scaled(_COMMITS, 72), 8)
    in_child(write_day, root := bench.folder / "day", day)
    in_child(write_day, early := bench.folder / "early", replace(day, commits=day.commits // 8))
    with ThreadPoolExecutor() as pool:
        found = pool.map(_watch, [root, early], [max(0.1, 16 * bench.scale)] * 2)
    for when, ours, theirs in zip(("to its first estimate", "idle"), *found, strict=True):
        what = f"`watch` beside a day of {day.workers:,} workers: {when}"
        yield Row(what, ours, f"an eighth of the commits: {theirs}", "")
    yield from _finish(bench, root, day, "integer")


def with_text_ids(bench: Bench) -> Iterator[Row]:
    day = Day(bench.scaled(_WORKERS, 4), bench.scaled(_COMMITS, 72), 1, is_text=True)
    in_child(write_day, root := bench.folder / "day", day)
    yield from _finish(bench, root, day, "text")


def _finish(bench: Bench, root: Path, day: Day, kind: str) -> Iterator[Row]:
    def rejoin(how: str) -> Run:
        return run_module("jobs.rejoin", root, json.dumps(astuple(day)), how)

    what = f"a day of {day.workers:,} workers, {day.size:,} {kind} ids"
    runs = [rejoin("leave") for _ in range(min(bench.runs, 3))]  # each takes an unclaimed batch
    yield Row(
        f"{what}: reopening",
        f"{spread([run.output['seconds'] for run in runs], ' s')}, "
        f"{max(run.peak_mib for run in runs):,.0f} MiB",
        f"before it opens: {runs[0].output['mib_before']:,.0f} MiB",
        spread([run.output["cpu_seconds"] for run in runs], " s of CPU"),
    )
    finished = rejoin("finish")
    if not (seals := list(root.glob(f"*/*/*/{paths.SEAL}"))):
        raise SystemExit("The worker that did the rest left no seal.")
    scored = run_aggregator(root, None)
    require_agreement(scored.output, {METRIC: (day.size - 1) / 2}, 1e-12)
    size = f"the seal: {seals[0].stat().st_size / 1e6:.2g} MB"
    yield Row(f"{what}: doing the rest and sealing", summary([finished]), "", size)
    yield Row(f"{what}: scoring", summary([scored]), "", "")


def _watch(root: Path, seconds: float) -> tuple[str, str]:
    """Measures a `watch` up to its first estimate, and then while nothing is committed.

    Each heart beats once in `seconds` throughout.
    """
    folder, is_over = Folder.at(next(root.glob(f"*/*/*/{paths.WORKERS}"))), threading.Event()
    beats = {file: read_record(folder, file, Heartbeat) for file in folder.list().files}

    def beat() -> None:
        began = time.monotonic()
        for count, file in enumerate(itertools.cycle(beats), 1):
            last = beats[file]
            beats[file] = msgspec.structs.replace(last, beat=last.beat + 1, written_at=time.time())
            replace_record(folder, file, beats[file])
            if is_over.wait(began + seconds * count / len(beats) - time.monotonic()):
                return

    def spent(pid: int) -> tuple[float, float, int]:
        bytes_read = int(Path(f"/proc/{pid}/io").read_text().split()[1])
        return time.monotonic(), cpu_seconds(pid), bytes_read

    (hearts := threading.Thread(target=beat, daemon=True)).start()
    with watching(root, once_it_says=b"estimate") as (pid, _):
        before = spent(pid)
        peak_kib = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
        time.sleep(4 * seconds)  # long enough for it to count the commits again
        elapsed, cpu, read = (now - then for now, then in zip(spent(pid), before, strict=True))
    is_over.set()
    hearts.join()
    return (
        f"{before[1]:.0f} s of CPU, {peak_kib >> 10:,} MiB",
        f"{100 * cpu / elapsed:.1f}% of a core, {read / elapsed / 1e3:,.0f} kB read a second",
    )
