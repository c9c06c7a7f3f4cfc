"""nuScenes-style AP for "car" on synthetic scenes. Any number of ranks prints the same figures.

torchrun --standalone --nproc-per-node 4 examples/nuscenes_cars.py evals/cars
aggregator run evals/cars --metrics nuscenes_ap
"""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from aggregator import aggregate
from writer import Writer

Box = dict[str, Any]
SCENES = 101  # no multiple of 4, so the sampler pads with repeats


def car(random: np.random.Generator, centre: Any, **more: Any) -> Box:
    yaw = random.normal(0, 0.1)
    return {
        "translation": [*centre, 1.0],
        "size": random.normal([1.9, 4.6, 1.7], 0.1),
        "rotation": [np.cos(yaw / 2), 0.0, 0.0, np.sin(yaw / 2)],
        "velocity": random.normal([8, 0], 0.3),
        "detection_name": "car",
        "attribute_name": "vehicle.moving",
        **more,
    }


class Scenes(Dataset[dict[str, Any]]):
    """Each scene comes with what a noisy detector finds in it, and depends on its number alone."""

    def __len__(self) -> int:
        return SCENES

    def __getitem__(self, number: int) -> dict[str, Any]:
        random = np.random.default_rng(number)
        ego = random.uniform(0, 1000, 2)
        cars = ego + random.uniform(-45, 45, (random.integers(12), 2))
        seen = cars[random.random(len(cars)) < 0.9]
        ghosts = ego + random.uniform(-45, 45, (3, 2))
        found = [(at + random.normal(0, 0.6, 2), random.uniform(0.3, 1)) for at in seen]
        found += [(at, random.uniform(0, 0.6)) for at in ghosts]
        return {
            "token": f"scene-{number:03}",
            "ego_translation": [*ego, 0.0],
            "target": [car(random, at, num_pts=int(random.integers(30))) for at in cars],
            "pred": [car(random, at, detection_score=score) for at, score in found],
        }


def collate(scenes: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {key: [scene[key] for scene in scenes] for key in scenes[0]}


def main(root: str) -> None:
    dist.init_process_group("gloo")
    scenes = Scenes()
    sampler: DistributedSampler[int] = DistributedSampler(scenes, shuffle=False)
    with Writer(root, size=len(scenes), task="detection3d", metrics=["nuscenes_ap"]) as writer:
        for batch in DataLoader(scenes, batch_size=8, sampler=sampler, collate_fn=collate):
            writer.log(batch.pop("token"), **batch)

    dist.barrier()  # only because this script stands in for `aggregator watch`
    if dist.get_rank() == 0:
        (result,) = aggregate(root)
        for metres in (0.5, 1, 2, 4):
            print(f"car AP at {metres} m: {result.metrics[f'nuscenes_ap/car/{metres}']}")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="the folder to log to")
    main(parser.parse_args().root)
