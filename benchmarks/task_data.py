"""Seeded boxes and texts, as 8 ranks' shards and as the files that each reference reads."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from writer import Writer

_RANKS = 8
_NUSCENES_CLASSES = [
    *("car", "pedestrian", "barrier", "traffic_cone", "truck"),
    *("trailer", "bus", "construction_vehicle", "motorcycle", "bicycle"),
]


def _log(folder: Path, ids: list[Any], task: str, **columns: list[Any]) -> None:
    for rank in range(_RANKS):
        with Writer(
            folder / "evals", size=len(ids), task=task, attempt="a", rank=rank, world_size=_RANKS
        ) as writer:
            for start in range(rank, len(ids), 16 * _RANKS):
                batch = slice(start, start + 16 * _RANKS, _RANKS)
                writer.log(ids[batch], **{name: values[batch] for name, values in columns.items()})


def _save(path: Path, content: object) -> None:
    path.write_text(json.dumps(content))


def write_coco(folder: Path, images: int) -> None:
    """About 7 objects and exactly 100 detections an image, half of them near an object."""
    random = np.random.default_rng(0)

    def boxes(count: int) -> Any:
        corner = random.uniform(0, 400, (count, 2))
        return np.hstack([corner, corner + np.exp(random.uniform(2.5, 5.5, (count, 2)))])

    def as_json(image: int, found: dict[str, Any]) -> list[dict[str, Any]]:
        sizes = np.hstack([found["boxes"][:, :2], found["boxes"][:, 2:] - found["boxes"][:, :2]])
        pairs = zip(sizes.tolist(), found["labels"].tolist(), strict=True)
        return [{"image_id": image, "bbox": box, "category_id": label} for box, label in pairs]

    pred, target = [], []
    for count in random.integers(1, 14, images):
        truth = {"boxes": boxes(count), "labels": random.integers(1, 81, count)}
        near = random.integers(count, size=50)
        shifted = truth["boxes"][near] + np.tile(random.normal(0, 6, (50, 2)), 2)
        labels = np.append(truth["labels"][near], random.integers(1, 81, 50))
        scores = random.random(100) * np.repeat([1, 0.6], 50)
        pred.append({"boxes": np.vstack([shifted, boxes(50)]), "labels": labels, "scores": scores})
        target.append(truth)
    _log(folder, list(range(images)), "detection", pred=pred, target=target)
    objects = [one for image, truth in enumerate(target) for one in as_json(image, truth)]
    for number, one in enumerate(objects, 1):
        one.update(id=number, iscrowd=0, area=one["bbox"][2] * one["bbox"][3])
    listed = {
        "images": [{"id": n} for n in range(images)],
        "categories": [{"id": n} for n in range(1, 81)],
    }
    _save(folder / "truth.json", {"info": {}, "annotations": objects, **listed})
    results = [
        {**one, "score": score}
        for image, found in enumerate(pred)
        for one, score in zip(as_json(image, found), found["scores"].tolist(), strict=True)
    ]
    _save(folder / "results.json", results)


def write_nuscenes(folder: Path, frames: int) -> None:
    """35 objects and 200 predictions a frame, 100 of them near an object."""
    random = np.random.default_rng(0)

    def boxes(centres: Any, classes: Any, key: str, values: Any) -> list[dict[str, Any]]:
        count = len(centres)
        yaw, zeros = random.normal(0, 0.3, count), np.zeros(count)
        fields = {
            "translation": np.column_stack([centres, zeros]),
            "size": random.uniform(1.5, 3, (count, 3)),
            "rotation": np.column_stack([np.cos(yaw / 2), zeros, zeros, np.sin(yaw / 2)]),
            "velocity": random.normal(0, 0.3, (count, 2)),
            "detection_name": np.array(_NUSCENES_CLASSES)[classes],
            "attribute_name": random.choice(["vehicle.moving", "vehicle.parked"], count),
            key: values,
        }
        rows = zip(*(column.tolist() for column in fields.values()), strict=True)
        return [dict(zip(fields, row, strict=True)) for row in rows]

    tokens, egos = [f"{n:032x}" for n in range(frames)], random.uniform(0, 1000, (frames, 3))
    pred, target = [], []
    for ego in egos:
        centres = ego[:2] + random.uniform(-45, 45, (135, 2))
        classes, near = (random.geometric(0.35, 135) - 1) % 10, random.integers(35, size=100)
        target.append(boxes(centres[:35], classes[:35], "num_pts", random.integers(30, size=35)))
        found = np.vstack([centres[near] + random.normal(0, 0.7, (100, 2)), centres[35:]])
        scores = random.random(200) * np.repeat([1, 0.6], 100)
        pred.append(boxes(found, np.append(classes[near], classes[35:]), "detection_score", scores))
    _log(folder, tokens, "detection3d", pred=pred, target=target, ego_translation=egos.tolist())
    samples = zip(tokens, target, egos.tolist(), strict=True)
    _save(
        folder / "truth.json",
        [{"sample_token": t, "target": b, "ego_translation": e} for t, b, e in samples],
    )
    results = {
        t: [{"sample_token": t, **box} for box in b] for t, b in zip(tokens, pred, strict=True)
    }
    _save(folder / "results.json", {"meta": {}, "results": results})


def write_summaries(folder: Path, pairs: int) -> None:
    """As long as CNN/DailyMail's: 4 sentences of about 14 words, from a Zipfian 40,000."""
    random = np.random.default_rng(0)
    syllables = [start + vowel for start in "bcdfglmnprstv" for vowel in "aeiou"]
    endings = ["", "", "", "s", "ed", "ing", "er", "ly", "ation", "ness", "ment", "al"]
    words = [
        "".join(random.choice(syllables, 1 + (n > 60) + (n > 1500)))
        + random.choice(endings) * (n > 60)
        for n in range(40_000)
    ]
    cumulative = np.cumsum(1 / np.arange(1, len(words) + 1))

    def draw(count: int) -> Any:
        return np.searchsorted(cumulative, random.random(count) * cumulative[-1])

    def text(sentences: list[Any]) -> str:
        return "\n".join(" ".join(words[n] for n in one).capitalize() + "." for one in sentences)

    pred, target = [], []
    for _ in range(pairs):
        sentences = [draw(length) for length in random.integers(8, 21, 4)]
        reworded = [np.where(random.random(len(s)) < 0.4, s, draw(len(s))) for s in sentences]
        target.append(text(sentences))
        pred.append(text([reworded[n] for n in random.permutation(4)]))
    _log(folder, list(range(pairs)), "text", pred=pred, target=target)
    _save(folder / "texts.json", {"pred": pred, "target": target})
