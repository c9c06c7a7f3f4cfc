"""Detection and text, from files to figures. Their references are slow, so each runs once."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import task_data
from benchmarks.measure import (
    Bench,
    Row,
    Run,
    in_child,
    race,
    resampling,
    run_aggregator,
    run_module,
    run_process,
)

_DEVKIT_SCRIPT = Path(__file__).parents[1] / "tests/support/nuscenes_devkit.py"


def coco(bench: Bench) -> Iterator[Row]:
    images = bench.scaled(5000, 20)
    in_child(task_data.write_coco, bench.folder, images)
    ours = partial(run_aggregator, bench.folder, "coco")
    peer = partial(run_module, "peers.references", "coco", bench.folder)
    what = f"COCO boxes, {images:,} x 100"
    yield race(what, ours, "pycocotools", peer, runs=bench.runs, peer_runs=1)


def coco_intervals(bench: Bench) -> Iterator[Row]:
    images, resamples = bench.scaled(5000, 20), bench.scaled(1000, 20)
    in_child(task_data.write_coco, bench.folder, images)
    run = partial(run_aggregator, bench.folder, "coco")
    yield resampling(f"COCO's 12 figures, {images:,} x 100", run, resamples, bench.runs)


def nuscenes(bench: Bench) -> Iterator[Row]:
    frames, python = bench.scaled(6000, 10), os.environ.get("GATHERLESS_NUSCENES_PYTHON")
    if not python:
        raise SystemExit("The devkit needs its own environment: source .ci/nuscenes-devkit.sh")
    in_child(task_data.write_nuscenes, bench.folder, frames)

    def devkit() -> Run:
        files = [bench.folder / "truth.json", bench.folder / "results.json"]
        run = run_process([python, "-I", _DEVKIT_SCRIPT, *files])
        return Run(run.seconds, run.peak_mib, run.output[0])

    ours, what = partial(run_aggregator, bench.folder, "nuscenes"), f"nuScenes, {frames:,} x 200"
    yield race(what, ours, "nuscenes-devkit", devkit, runs=bench.runs, peer_runs=1)


def rouge(bench: Bench) -> Iterator[Row]:
    pairs = bench.scaled(11_000)
    in_child(task_data.write_summaries, bench.folder, pairs)
    ours = partial(run_aggregator, bench.folder, "rouge(stem=true, tokenizer=ascii)")
    peer = partial(run_module, "peers.references", "rouge", bench.folder)
    what = f"ROUGE with stemming, {pairs:,} pairs"
    yield race(what, ours, "rouge-score", peer, runs=bench.runs, peer_runs=1)
