"""ResNet-18 on batches of 16 images, with and without a Writer, taking turns."""

import json
import sys
import time
from collections import defaultdict

import torch
from transformers import ResNetConfig, ResNetForImageClassification

from writer import Writer

BATCH = 16


@torch.no_grad()
def main(root: str, steps: int, runs: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shape = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    model = ResNetForImageClassification(ResNetConfig(**shape, num_labels=1000)).eval().to(device)
    images, target = torch.randn(BATCH, 3, 224, 224).to(device), torch.arange(BATCH).to(device)
    found = defaultdict(list)

    def evaluate(logging: bool) -> None:
        began = time.perf_counter()
        writer = Writer(root, size=steps * BATCH) if logging else None
        in_writer = time.perf_counter() - began
        for step in range(steps):
            logits = model(images).logits
            if writer:
                before = time.perf_counter()
                writer.log(target + step * BATCH, logits=logits, target=target)
                in_writer += time.perf_counter() - before
        logits.sum().item()  # waits for the device
        before = time.perf_counter()
        if writer:
            writer.close()
            found["share"].append((in_writer + time.perf_counter() - before) / (before - began))
        found["logging" if logging else "nothing"].append(time.perf_counter() - began)

    evaluate(logging=True)
    found.clear()  # that was the warm-up
    for run in range(runs):
        evaluate(logging=run % 2 == 0)
        evaluate(logging=run % 2 == 1)
    print(json.dumps({**found, "device": "GPU" if device == "cuda" else "CPU"}))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
