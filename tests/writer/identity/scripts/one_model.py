"""FOLDER VALUE NAME...: evaluates one model. With HOLD, stays until `done`."""

import os
import sys

from tests.writer.identity.scripts.common import FOLDER, evaluate, model_of, report, wait_for

rank, value = int(os.environ["RANK"]), sys.argv[2]
if os.environ.get("FILE_RENDEZVOUS"):
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{FOLDER}/store", rank=rank, world_size=2)
said = {name: evaluate(name, value, model=model_of(value)) for name in sys.argv[3:]}
report(f"model-{value}-rank-{rank}", said)
if os.environ.get("HOLD"):
    wait_for("done")
os._exit(0)  # as a killed job does, it leaves the rendezvous file behind
