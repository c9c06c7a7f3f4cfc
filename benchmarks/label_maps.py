"""Segmentation: what label maps cost to score, to store and to log."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.measure import Bench, Row, require_agreement, run_aggregator, run_module, summary

_METRICS = "miou,dice,pixel_accuracy"
_MODEL_SECONDS = 0.025


def scoring(bench: Bench) -> Iterator[Row]:
    maps, depth = bench.scaled(200), bench.scaled(96)
    cases = [
        (f"{maps} label maps of 512 x 512", "uint8", [maps, 512, 512]),
        (f"{maps} label maps of 512 x 512", "int64", [maps, 512, 512]),
        (f"two volumes of {depth} x 256 x 256", "uint8", [2, depth, 256, 256]),
    ]
    for number, (what, dtype, shape) in enumerate(cases):
        root = bench.folder / str(number)
        job = run_module("jobs.label_maps", root, dtype, 0, *shape).output
        merged, alone = (
            [run_aggregator(root, _METRICS, predictions=wanted) for _ in range(bench.runs)]
            for wanted in (True, False)
        )
        for run in (*merged, *alone):
            require_agreement(run.output, job["answers"], 1e-12)
        against = f"with no merged file: {summary(alone)}"
        yield Row(f"{what}, {dtype}", summary(merged), against, "")


def storing(bench: Bench) -> Iterator[Row]:
    """A sleep stands for the model. The time is one run's mean for a prediction and its target."""
    count = bench.scaled(500)
    for dtype in ("uint8", "int64"):
        root = bench.folder / dtype
        job = run_module("jobs.label_maps", root, dtype, _MODEL_SECONDS, count, 1024, 2048).output
        stored = sum(file.stat().st_size for file in root.rglob("*.parquet"))
        require_agreement(run_aggregator(root, _METRICS).output, job["answers"], 1e-12)
        yield Row(
            f"{count} label maps of 1024 x 2048, {dtype}, on disk and in the loop",
            f"{stored / 1e6:,.0f} MB; `log`: {job['log_ms']:.3g} ms",
            f"raw: {job['raw_bytes'] / 1e6:,.0f} MB; cloning: {job['clone_ms']:.3g} ms",
            f"{job['raw_bytes'] / stored:,.0f}x smaller",
        )
