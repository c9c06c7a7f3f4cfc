"""ROOT resnet|large SCALE RUNS: times `close` and `log` with and without `model=`."""

from __future__ import annotations

import hashlib
import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import nn

from aggregator import aggregate
from writer import Writer

BATCH, BATCHES = 64, 200
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def resnet_50(scale: float) -> nn.Module:
    """The tensors of a ResNet-50. It is never called."""
    stem = max(1, round(64 * scale**0.5))
    shapes, inputs = [(3, stem, 7)], stem
    for stage, blocks in enumerate((3, 4, 6, 3)):
        width = stem << stage
        shapes.append((inputs, 4 * width, 1))
        for _ in range(blocks):
            shapes += [(inputs, width, 1), (width, width, 3), (width, 4 * width, 1)]
            inputs = 4 * width
    layers = [nn.Sequential(nn.Conv2d(*one, bias=False), nn.BatchNorm2d(one[1])) for one in shapes]
    return nn.Sequential(*layers, nn.Linear(inputs, 1000))


def large(scale: float) -> nn.Module:
    width = max(1, round(4096 * scale**0.5))
    return nn.Sequential(*(nn.Linear(width, width, dtype=torch.bfloat16) for _ in range(60)))


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


@torch.no_grad()
def main(root: str, kind: str, scale: float, runs: int) -> None:
    model = {"resnet": resnet_50, "large": large}[kind](scale).to(DEVICE)
    tensors = list(model.state_dict().values())
    logits, target = torch.randn(BATCH, 10).to(DEVICE), (torch.arange(BATCH) % 10).to(DEVICE)

    def evaluate(name: str, step: int, given: nn.Module | None) -> dict[str, float]:
        writer = Writer(root, size=BATCH * BATCHES, model=given, name=name, step=step)
        calls = []
        for index in torch.arange(BATCH * BATCHES).view(BATCHES, BATCH):
            began = time.perf_counter()
            writer.log(index, logits=logits, target=target)
            calls.append(time.perf_counter() - began)
        return {f"log_{name}": statistics.median(calls), f"close_{name}": seconds_of(writer.close)}

    def sha256() -> str:
        digest = hashlib.sha256()
        for one in tensors:
            digest.update(one.cpu().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def one_pass() -> float:
        return torch.stack([one.sum().float() for one in tensors]).sum().item()

    turns, hashes = [], []
    for step in range(runs + 2):  # the first is the warm-up, and the last has one bit changed
        if step == runs + 1:
            tensors[-2].view(-1).view(torch.uint8)[0] ^= 1
        turn = {**evaluate("with", step, model), **evaluate("without", step, None)}
        turn["sha256"] = seconds_of(lambda: hashes.append(sha256()))
        turns.append({**turn, "sum": seconds_of(one_pass)})

    results = aggregate(root, ["accuracy"])
    found = [one.weights for one in results if one.name == "with"]
    expected = (logits.argmax(dim=1) == target).double().mean().item()
    if [one == found[0] for one in found] != [one == hashes[0] for one in hashes]:
        raise SystemExit(f"The fingerprints {found} and the hashes {hashes} change differently.")
    if {one.metrics["accuracy"] for one in results} != {expected}:
        raise SystemExit(f"An accuracy is not {expected}.")
    size = {"values": sum(one.numel() for one in tensors), "bytes": sum(x.nbytes for x in tensors)}
    print(
        json.dumps({"turns": turns[1:-1], "device": "GPU" if DEVICE == "cuda" else "CPU", **size})
    )


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]), int(sys.argv[4]))
