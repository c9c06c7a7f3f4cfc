"""ResNet-18 on batches of 16 images, with and without a Writer.

The two evaluations take turns batch by batch, because a machine's speed drifts by more than 1%.
"""

import json
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import ResNetConfig, ResNetForImageClassification

from writer import Writer

BATCH = 16


def cpu_seconds(threads: set[threading.Thread]) -> float:
    clocks = [time.pthread_getcpuclockid(thread.ident) for thread in threads if thread.ident]
    return sum(map(time.clock_gettime, clocks))


@torch.no_grad()
def main(root: str, steps: int, runs: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shape = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    model = ResNetForImageClassification(ResNetConfig(**shape, num_labels=1000)).eval().to(device)
    images, target = torch.randn(BATCH, 3, 224, 224).to(device), torch.arange(BATCH).to(device)

    def evaluate_both(run: int) -> dict[str, float]:
        seconds: dict[str, float] = defaultdict(float)

        @contextmanager
        def charged_to(*accounts: str) -> Iterator[None]:
            began = time.perf_counter()
            yield
            for account in accounts:
                seconds[account] += time.perf_counter() - began

        other_threads = set(threading.enumerate())
        with charged_to("logging", "writer"):
            writer = Writer(root, size=steps * BATCH, step=run)
        for step in range(steps):
            for side in ("logging", "nothing")[:: 1 if step % 2 else -1]:
                with charged_to(side):
                    logits = model(images).logits
                    if side == "logging":
                        with charged_to("writer"):
                            writer.log(target + step * BATCH, logits=logits, target=target)
                    logits.sum().item()  # waits for the device
        # Its threads run during both sides' turns, so all their work is added to its own.
        background = cpu_seconds(set(threading.enumerate()) - other_threads)
        seconds["logging"] += background
        seconds["writer"] += background
        with charged_to("logging", "writer"):
            writer.close()
        return seconds

    evaluate_both(0)  # the warm-up
    pairs = [evaluate_both(1 + run) for run in range(runs)]
    print(json.dumps({"pairs": pairs, "device": "GPU" if device == "cuda" else "CPU"}))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
