"""Runs the benchmarks and prints their table. It needs Linux, and an otherwise idle machine."""

from __future__ import annotations

import argparse
import compileall
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import (
    aggregation,
    daemon,
    day,
    groups,
    growth,
    importing,
    label_maps,
    large,
    live_page,
    loop,
    resume,
    tasks,
    traffic,
)
from benchmarks.measure import Bench, Row

BENCHMARKS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    "loop": loop.held_time,
    "resnet": loop.whole_evaluation,
    "weights": loop.fingerprint,
    "writer-memory": loop.writer_memory,
    "start-up": aggregation.start_up,
    "wide": aggregation.wide,
    "tall": aggregation.tall,
    "capped": large.capped,
    "ray": large.on_ray,
    "billion": large.billion,
    "latency": daemon.latency,
    "memory": aggregation.memory,
    "intervals": aggregation.intervals,
    "groups": groups.group_and_per,
    "coco": tasks.coco,
    "coco-intervals": tasks.coco_intervals,
    "nuscenes": tasks.nuscenes,
    "rouge": tasks.rouge,
    "maps": label_maps.scoring,
    "maps-stored": label_maps.storing,
    "classes": aggregation.many_classes,
    "columns": growth.columns,
    "keep-last": growth.keep_last,
    "import": importing.jsonl,
    "ranks": aggregation.many_ranks,
    "idle": daemon.idle,
    "idle-s3": daemon.idle_in_a_bucket,
    "page": live_page.large_sweep,
    "page-rerun": live_page.rerun,
    "day": day.with_integer_ids,
    "day-text": day.with_text_ids,
    # These come last, since they enlarge this process, which counts in its children's peaks.
    "uneven": resume.uneven,
    "kill": resume.lost_to_a_kill,
    "resume-loop": resume.held_time,
    "operations": traffic.operations,
    "read-back": traffic.read_back,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="below 1, the figures mean nothing")
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path("build"),
        help="for the data: 5 GB, and 50 for a billion rows",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {', '.join(unknown)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    # An installed package has its bytecode, which a checkout may lack.
    for package in ("aggregator", "writer"):
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    print("| what | Gatherless | against | result |\n|---|---|---|---|")
    for name in arguments.names or BENCHMARKS:
        with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.folder) as folder:
            for row in BENCHMARKS[name](
                Bench(Path(folder).resolve(), arguments.runs, arguments.scale)
            ):
                print(row, flush=True)


if __name__ == "__main__":
    main()
