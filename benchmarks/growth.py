"""Whether the time grows in proportion to the columns, and to the steps under `--keep-last`."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.daemon import watching, write_one
from benchmarks.measure import (
    Bench,
    Row,
    in_child,
    require_agreement,
    run_aggregator,
    spread,
    summary,
)
from writer import Writer

_ROWS, _KEPT = 64, 3


def write_columns(root: Path, count: int) -> None:
    with Writer(root, size=_ROWS, rank=0, world_size=1) as writer:
        writer.log(range(_ROWS), **{f"c{n}": [float(n)] * _ROWS for n in range(count)})


def columns(bench: Bench) -> Iterator[Row]:
    counts, runs = [bench.scaled(200) * factor for factor in (1, 10)], []
    for count in counts:
        root, means = bench.folder / str(count), {f"mean:c{n}": n for n in range(count)}
        in_child(write_columns, root, count)
        names = ",".join(means)
        runs.append([run_aggregator(root, names, predictions=True) for _ in range(bench.runs)])
        require_agreement(runs[-1][0].output, means, 0)
    ratios = [many.seconds / few.seconds for few, many in zip(*runs, strict=True)]
    against = f"{counts[0]:,}: {summary(runs[0])}"
    yield Row(f"{counts[1]:,} columns", summary(runs[1]), against, spread(ratios, "x the time"))


def write_steps(root: Path, count: int) -> None:
    for step in range(count):
        write_one(root, step)


def _seconds_to_catch_up(root: Path, count: int) -> float:
    in_child(write_steps, root, count)
    with watching(root, "--keep-last", str(_KEPT)) as (_, next_result):
        began = time.perf_counter()
        for step in range(count):
            require_agreement(next_result()["metrics"], {"mean:loss": step}, 0)
        seconds = time.perf_counter() - began
        time.sleep(2)  # for the cleaning after the last result
    if (left := len(list(root.rglob("*.parquet")))) != _KEPT + 1:  # the best step stays too
        raise SystemExit(f"--keep-last {_KEPT} left the shards of {left} steps.")
    return seconds


def keep_last(bench: Bench) -> Iterator[Row]:
    """Times `watch` as it scores and cleans steps that are already written."""
    counts = [bench.scaled(500, 2 * _KEPT) * factor for factor in (1, 4)]
    turns = [
        [_seconds_to_catch_up(bench.folder / f"{turn}-{count}", count) for count in counts]
        for turn in range(bench.runs)
    ]
    few, many = zip(*turns, strict=True)
    yield Row(
        f"`watch --keep-last {_KEPT}` over {counts[1]:,} steps",
        spread(many, " s"),
        f"{counts[0]:,}: {spread(few, ' s')}",
        spread([long / short for short, long in turns], "x the time"),
    )
