"""`aggregator run`, as a whole process, on shards that are in the page cache."""

from __future__ import annotations

import math
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import (
    PROGRAMS,
    Bench,
    Row,
    in_child,
    race,
    require_agreement,
    resampling,
    run_aggregator,
    run_module,
    run_process,
    spread,
    summary,
)
from benchmarks.scores import TALL_METRICS, WIDE_CLASSES, WIDE_METRICS, write_scores
from writer import Writer

WIDE_AND_AUROC = f"{WIDE_METRICS},auroc"


def start_up(bench: Bench) -> Iterator[Row]:
    """`--version` imports no command, so a run on two rows shows what a command pays."""
    in_child(write_two_rows, bench.folder, 2)
    libraries = [sys.executable, "-c", "import numpy, pyarrow, typer"]
    version = [PROGRAMS / "aggregator", "--version"]
    for what, ours in (
        ("`aggregator --version`", partial(run_process, version, parse=bytes.decode)),
        ("a run on 2 rows", partial(run_aggregator, bench.folder, "accuracy")),
    ):
        turns = [(ours(), run_process(libraries, parse=bytes.decode)) for _ in range(bench.runs)]
        own, bare = zip(*turns, strict=True)
        ratios = spread([one.seconds / other.seconds for one, other in turns], "x the time")
        yield Row(
            what, summary(own), f"importing NumPy, pyarrow and typer: {summary(bare)}", ratios
        )


def wide(bench: Bench) -> Iterator[Row]:
    size = bench.scaled(50_000, WIDE_CLASSES) + 1
    in_child(write_scores, bench.folder, "wide", size)
    ours = partial(run_aggregator, bench.folder, WIDE_AND_AUROC)
    peer = partial(run_module, "peers.tables", "pandas-wide", bench.folder)
    what = f"wide, {size:,} x {WIDE_CLASSES:,}"
    yield race(what, ours, "pandas + scikit-learn", peer, runs=bench.runs)


def tall(bench: Bench) -> Iterator[Row]:
    size = bench.scaled(20_000_000) + 3
    in_child(write_scores, bench.folder, "tall", size)
    ours = partial(run_aggregator, bench.folder, TALL_METRICS)
    for label, name in (
        ("pandas + scikit-learn", "pandas"),
        ("DuckDB", "duckdb"),
        ("Polars", "polars"),
    ):
        peer = partial(run_module, "peers.tables", name, bench.folder)
        what = f"tall, {size:,} binary"
        yield race(what, ours, label, peer, runs=bench.runs, tolerance=1e-6)


def memory(bench: Bench) -> Iterator[Row]:
    size, roots = bench.scaled(50_000, WIDE_CLASSES), (bench.folder / "1", bench.folder / "10")
    for root in roots:
        in_child(write_scores, root, "wide", size * int(root.name) + 1)
    turns = [
        [run_aggregator(root, WIDE_AND_AUROC, predictions=True) for root in roots]
        for _ in range(bench.runs)
    ]
    small, large = zip(*turns, strict=True)
    ratios = [ten.seconds / one.seconds for one, ten in turns]
    what = f"wide at {10 * size + 1:,} rows, with the merged file"
    yield Row(what, summary(large), f"a tenth: {summary(small)}", spread(ratios, "x the time"))


def intervals(bench: Bench) -> Iterator[Row]:
    size, resamples = bench.scaled(50_000, WIDE_CLASSES) + 1, bench.scaled(1000, 20)
    in_child(write_scores, bench.folder, "wide", size)
    for label, metrics in (("accuracy and F1", "accuracy,f1_macro"), ("AUROC", "auroc")):
        run = partial(run_aggregator, bench.folder, metrics)
        yield resampling(f"{label}, wide", run, resamples, bench.runs)


def many_classes(bench: Bench) -> Iterator[Row]:
    classes = bench.scaled(2**20)
    in_child(write_two_rows, bench.folder, classes)
    runs = [run_aggregator(bench.folder, None, predictions=True) for _ in range(bench.runs)]
    loss = math.log(classes - 1 + math.e) - 0.5
    require_agreement(runs[-1].output, {"accuracy": 0.5, "log_loss": loss}, 1e-6)
    yield Row(f"2 rows of {classes:,} classes, the usual metrics", summary(runs), "", "")


def write_two_rows(root: Path, classes: int) -> None:
    with Writer(root, size=2, rank=0, world_size=1) as writer:
        writer.log([0, 1], logits=np.eye(2, classes, dtype=np.float32), target=[0, classes - 1])


def write_many_ranks(root: Path, ranks: int) -> None:
    for rank in range(ranks):
        with Writer(root, size=64 * ranks, rank=rank, world_size=ranks, attempt="a") as writer:
            index = range(rank, 64 * ranks, ranks)
            writer.log(index, probs=[n % 7 / 7 for n in index], target=[n % 2 for n in index])


def many_ranks(bench: Bench) -> Iterator[Row]:
    counts = [bench.scaled(256, 2) * factor for factor in (1, 4, 16)]
    for ranks in counts:
        in_child(write_many_ranks, bench.folder / str(ranks), ranks)
    turns = [
        [run_aggregator(bench.folder / str(ranks), TALL_METRICS) for ranks in counts]
        for _ in range(bench.runs)
    ]
    few, some, many = zip(*turns, strict=True)
    seconds = [statistics.median(run.seconds for run in runs) for runs in (few, some, many)]
    slopes = [1e3 * (seconds[n + 1] - seconds[n]) / (counts[n + 1] - counts[n]) for n in (0, 1)]
    yield Row(
        f"{counts[1]:,} ranks' files",
        summary(some),
        f"{counts[0]:,} ranks: {summary(few)}; {counts[2]:,} ranks: {summary(many)}",
        f"{slopes[0]:.2f} ms, then {slopes[1]:.2f} ms a further rank",
    )
