"""Joins the evaluation that `day_files` wrote, and prints what it cost to reach new work."""

from __future__ import annotations

import json
import resource
import sys
import time
from pathlib import Path

from benchmarks.day_files import KEY, METRIC, Day, values_of
from writer import Writer


def _peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(root: Path, day: Day, *, finishes: bool) -> None:
    ids = day.ids()
    figures = {"mib_before": _peak_mib()}
    began, cpu = time.perf_counter(), time.process_time()
    with Writer(root, size=day.size, resume=KEY, metrics=METRIC) as writer:
        for batch in writer.remaining(ids, batch_size=day.batch_size):
            if "seconds" not in figures and batch[0] not in writer.done:
                figures["seconds"] = time.perf_counter() - began
                figures["cpu_seconds"] = time.process_time() - cpu
                if not finishes:
                    writer.log(batch, value=values_of(batch))
                    break
            writer.log(batch, value=values_of(batch))
    print(json.dumps(figures))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Day(*json.loads(sys.argv[2])), finishes=sys.argv[3] == "finish")
