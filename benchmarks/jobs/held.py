"""Under torchrun: how long each way of collecting metrics holds the loop, beside a real model."""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torchmetrics
from torch import Tensor, nn
from torchmetrics import classification

from aggregator import aggregate
from writer import Writer

BATCH = 256
FIVE = ["accuracy", "accuracy@5", "f1_macro", "auroc", "ece"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# What is called for each batch, and what is called at the end.
Collector = tuple[Callable[[Tensor, Tensor, Tensor], object], Callable[[], Any]]


def with_torchmetrics(classes: int, names: list[str]) -> Collector:
    common: dict[str, Any] = {"num_classes": classes, "validate_args": False}
    metrics: dict[str, Any] = {
        "accuracy": classification.MulticlassAccuracy(average="micro", **common),
        "accuracy@5": classification.MulticlassAccuracy(average="micro", top_k=5, **common),
        "f1_macro": classification.MulticlassF1Score(**common),
        "auroc": classification.MulticlassAUROC(**common),
        "ece": classification.MulticlassCalibrationError(**common),
    }
    chosen = torchmetrics.MetricCollection({name: metrics[name] for name in names}).to(DEVICE)
    return (
        lambda index, logits, target: chosen.update(logits, target),
        lambda: {name: value.item() for name, value in chosen.compute().items()},
    )


def with_gather() -> Collector:
    """It gathers what every metric would need, but is charged only for computing accuracy."""
    kept: list[tuple[Tensor, ...]] = []

    def finish() -> dict[str, float]:
        ranks: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, [torch.cat(column) for column in zip(*kept, strict=True)])
        right = torch.cat([logits.argmax(dim=1) == target for _, logits, target in ranks])
        return {"accuracy": right.double().mean().item()}

    return lambda *batch: kept.append(tuple(tensor.cpu() for tensor in batch)), finish


def with_clones() -> Collector:
    """The floor. The copies are kept, as any collector must keep them."""
    kept = []
    return lambda i, logits, target: kept.append((i.clone(), logits.clone(), target.clone())), dict


def with_gatherless(root: str, size: int, step: int) -> Collector:
    writer = Writer(root, size=size, step=step)
    return lambda index, logits, target: writer.log(
        index, logits=logits, target=target
    ), writer.close


@torch.no_grad()
def main(root: str, size: int, classes: int, runs: int) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 512), nn.ReLU(), nn.Linear(512, classes)).to(DEVICE)
    inputs, targets = torch.randn(size, 32) * 3, torch.arange(size) % classes
    share = torch.arange(dist.get_rank(), size, dist.get_world_size())
    batches = [(i, inputs[i].to(DEVICE), targets[i].to(DEVICE)) for i in torch.split(share, BATCH)]

    def evaluate(collector: Collector) -> dict[str, Any]:
        (update, finish), calls = collector, []
        for index, x, target in batches:
            logits = model(x)
            began = time.perf_counter()
            update(index, logits, target)
            calls.append(time.perf_counter() - began)
        dist.barrier()  # so that no peer is charged for waiting on a slower rank
        began = time.perf_counter()
        answers = finish()
        held = torch.tensor(
            [(sum(calls) + time.perf_counter() - began) / len(calls), statistics.median(calls)]
        )
        dist.all_reduce(held, dist.ReduceOp.MAX)
        return {
            "held_us": 1e6 * held[0].item(),
            "call_us": 1e6 * held[1].item(),
            "answers": answers,
        }

    collectors: dict[str, Callable[[int], Collector]] = {
        "gatherless": lambda run: with_gatherless(root, size, run),
        "torchmetrics-five": lambda run: with_torchmetrics(classes, FIVE),
        "torchmetrics-accuracy": lambda run: with_torchmetrics(classes, FIVE[:1]),
        "gather": lambda run: with_gather(),
        "clone": lambda run: with_clones(),
    }
    turns = [
        {name: evaluate(make(run)) for name, make in collectors.items()} for run in range(runs)
    ]
    if dist.get_rank() == 0:
        turns[0]["gatherless"]["answers"] = aggregate(f"{root}/eval/0", FIVE)[0].metrics
        print(json.dumps({name: [turn[name] for turn in turns] for name in collectors}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
