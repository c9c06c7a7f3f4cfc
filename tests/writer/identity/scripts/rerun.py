"""FOLDER 1|2: a run and its rerun with one attempt=. The first run's rank 1 leaves a gap."""

import os
import sys

from tests.writer.identity.scripts.common import evaluate, report, wait_for

rank, run = int(os.environ["RANK"]), int(sys.argv[2])
if rank == 0:
    wait_for(f"run-{run}-rank-1")
said = {
    name: evaluate(name, run, attempt="job7")
    for name in ("whole", "gap")
    if (name, run, rank) not in [("gap", 1, 1), ("whole", 2, 1)]
}
report(f"run-{run}-rank-{rank}", said)
