"""What real workers ask of storage: how many operations, and how much they read back."""

from __future__ import annotations

import json
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.jobs import sleeping_workers as workers
from benchmarks.measure import Bench, Row, require_agreement, run_aggregator
from writer import Writer
from writer.format import paths
from writer.storage.local_store import LocalStore

_BATCH, _BATCH_SECONDS = 4, 0.2
_OPERATIONS = ("list", "read", "create", "replace", "delete", "delete_folder", "changed_at")


def operations(bench: Bench) -> Iterator[Row]:
    """The rate is from a worker's first batch to its last. The rest is joining and leaving."""
    batches, found = bench.scaled(150, 2), []
    for count in (bench.scaled(64, 3), bench.scaled(8, 2)):
        root, size = bench.folder / str(count), count * batches * _BATCH
        counts = _launch(root, count, size)
        _check(root, size)
        rate = sum(one["working"] for one in counts) / sum(one["seconds"] for one in counts)
        ends = statistics.mean(one["all"] - one["working"] for one in counts)
        found.append((count, f"{rate:.2f} a second, and {ends:.0f} to join and leave"))
    (many, ours), (few, theirs) = found
    yield Row(f"storage operations of each of {many} workers", ours, f"of {few}: {theirs}", "")


def read_back(bench: Bench) -> Iterator[Row]:
    """Counts what the check on resuming reads, and the one worker that verifies every shard."""
    count, batches, root = bench.scaled(16, 2), bench.scaled(50, 4), bench.folder / "evals"
    size = count * batches * _BATCH
    counts = _launch(root, count, size, most=batches // 2) + _launch(root, count, size, wait=True)
    _check(root, size)
    stored = sum(file.stat().st_size for file in root.rglob("worker-*.parquet"))
    read = sum(one["shard_bytes"] for one in counts)
    yield Row(
        f"shards read back by {count} workers, stopped halfway and run again with `wait=True`",
        f"{read:,.0f} bytes",
        f"stored: {stored:,} bytes",
        f"{read / stored:.2f}x",
    )


def _check(root: Path, size: int) -> None:
    found = run_aggregator(root, "mean:value").output
    require_agreement(found, {"mean:value": (size - 1) / 2}, 1e-12)


def _launch(
    root: Path, count: int, size: int, *, most: int | None = None, wait: bool = False
) -> list[Counter[str]]:
    """Runs the workers, each for `most` batches or to the end, and returns what each counted."""
    costs = [_BATCH_SECONDS / _BATCH] * size

    def work(number: int) -> None:
        counts, marks = _count_operations(), []
        with Writer(root, size=size, resume="bench") as writer:
            for ids in islice(writer.remaining(range(size), batch_size=_BATCH, wait=wait), most):
                marks.append((time.monotonic(), counts["all"]))
                workers.evaluate(writer, [ids], costs)
                marks.append((time.monotonic(), counts["all"]))
        spent = (
            [last - first for first, last in zip(marks[0], marks[-1], strict=True)] if marks else []
        )
        report = {**counts, **dict(zip(("seconds", "working"), spent, strict=False))}
        root.with_suffix(f".{number}").write_text(json.dumps(report))

    workers.seconds_for(count, work)
    return [Counter(json.loads(root.with_suffix(f".{n}").read_text())) for n in range(count)]


def _count_operations() -> Counter[str]:
    """Counts every call that this process makes to the store from now on, even one that fails."""
    counts = Counter[str]()

    def counted(name: str, operation: Callable[..., Any]) -> Callable[..., Any]:
        def call(store: LocalStore, path: str, *arguments: Any) -> Any:
            counts["all"] += 1
            result = operation(store, path, *arguments)
            if name == "read" and paths.is_shard(Path(path).name):
                counts["shard_bytes"] += len(result)
            return result

        return call

    for name in _OPERATIONS:
        setattr(LocalStore, name, counted(name, getattr(LocalStore, name)))
    return counts
