"""Logs 1 MB batches with nothing in between, so that the buffer stays full."""

import json
import sys
import time

import numpy as np

from writer import Writer

if __name__ == "__main__":
    root, batches = sys.argv[1], int(sys.argv[2])
    logits, began = np.random.default_rng(0).random((250, 1000), np.float32), time.perf_counter()
    with Writer(root, size=250 * batches) as writer:
        for batch in range(batches):
            writer.log(np.arange(250) + 250 * batch, logits=logits)
    print(json.dumps({"megabytes_a_second": batches / (time.perf_counter() - began)}))
