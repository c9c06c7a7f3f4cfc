"""`group=` and `per=`, against a plain run of the same metrics on the same shards."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.measure import (
    Bench,
    Row,
    in_child,
    require_agreement,
    run_aggregator,
    run_module,
    spread,
    summary,
)
from benchmarks.scores import TALL_METRICS, tall_batches
from writer import Writer

_RANKS, _ROWS_PER_GROUP = 8, 10


def write_grouped(root: Path, size: int) -> None:
    """Logs rows in no order. A `slide`, named by text, has one target, and a `user` has both."""
    random, groups = np.random.default_rng(1), size // _ROWS_PER_GROUP
    halves, users = random.integers(groups // 2, size=size), random.integers(groups, size=size)
    for rank in range(_RANKS):
        with Writer(root, size=size, rank=rank, world_size=_RANKS, attempt="a") as writer:
            for index, columns in tall_batches(size, rank, _RANKS):
                slides = [f"slide-{n}" for n in 2 * halves[index] + columns["target"]]
                writer.log(index, **columns, slide=slides, user=users[index])


def group_and_per(bench: Bench) -> Iterator[Row]:
    size = bench.scaled(1_000_000, 1000)
    in_child(write_grouped, bench.folder, size)
    peer = run_module("peers.tables", "pandas-groups", bench.folder).output
    for option, names in (
        ("group=slide", TALL_METRICS),
        ("per=user", TALL_METRICS),
        ("per=user", "f1_binary"),
        ("per=user", "mcc"),
    ):
        metrics = [f"{name}({option})" for name in names.split(",")]
        turns = [
            (run_aggregator(bench.folder, ",".join(metrics)), run_aggregator(bench.folder, names))
            for _ in range(bench.runs)
        ]
        grouped, plain = zip(*turns, strict=True)
        require_agreement(grouped[0].output, {name: peer[name] for name in metrics}, 1e-6)
        shape = f"{size:,} rows in {size // _ROWS_PER_GROUP:,} groups"
        yield Row(
            f"`{option}`, {shape}: {names.replace(',', ', ')}",
            summary(grouped),
            f"a plain run: {summary(plain)}",
            spread([one.seconds / other.seconds for one, other in turns], "x the time"),
        )
