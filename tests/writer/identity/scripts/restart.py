"""FOLDER group|no-group: rank 0 commits, rank 1 dies, and torchrun starts both again."""

import os
import signal
import sys

from tests.writer.identity.scripts.common import evaluate, report, reported, wait_for

rank = int(os.environ["RANK"])
restarted = reported("died")
if sys.argv[2] == "group":
    import torch.distributed as dist

    dist.init_process_group("gloo")

if restarted:
    report(f"second-{rank}", [evaluate(value=2), os.environ["TORCHELASTIC_RESTART_COUNT"]])
    wait_for(f"second-{1 - rank}")
elif rank == 0:
    report("first-0", evaluate(value=1))
    signal.pause()
else:
    # It leaves no claim, so only a new token keeps its successor out of rank 0's dead attempt.
    wait_for("first-0")
    report("died")
    os._exit(1)
