"""Small seeded evaluations of each task, with something to see in them."""

import numpy as np
import pandas as pd

from tests.support.jobs import share_out, write_ranks

HOSTILE = '</script><img src=x onerror="document.title=1"><!-- {{7*7}}'
WORDS = [
    "the",
    "council",
    "river",
    "plan",
    "city",
    "school",
    "storm",
    "market",
    "vote",
    "road",
    "bridge",
    "team",
    "won",
    "new",
    "late",
]


def log(root, columns, size, ids=None, world_size=3, batch_size=256, **options):
    ranks = share_out(columns, np.arange(size), world_size, batch_size, ids)
    samples = size if ids is None else len(set(ids))
    return write_ranks(root, ranks, size=samples, **options)


def classification(size=400, classes=5, skill=2.0, seed=0):
    data, model = np.random.default_rng(0), np.random.default_rng(seed + 1)
    target, site = data.integers(classes, size=size), data.choice(["north", "south", "west"], size)
    logits = model.standard_normal((size, classes), np.float32)
    logits[np.arange(size), target] += skill * np.where(site == "south", 0.5, 1)
    return {"logits": logits, "target": target, "site": site, "age": data.integers(90, size=size)}


def text(size=60):
    rng = np.random.default_rng(0)
    target = [rng.choice(WORDS, rng.integers(8, 30)) for _ in range(size)]
    pred = [
        np.where(rng.random(len(t)) < rng.random(), t, rng.choice(WORDS, len(t))) for t in target
    ]
    pred, target = ([" ".join(words) for words in texts] for texts in (pred, target))
    return {
        "pred": [HOSTILE, *pred[1:]],
        "target": target,
        "language": ["en", "<b>de"] * (size // 2),
    }


def detection(size=40):
    rng = np.random.default_rng(0)
    pred, target = [], []
    for count in rng.integers(1, 4, size):
        corner, labels = rng.uniform(0, 200, (count, 2)), rng.integers(6, size=count)
        boxes = np.hstack([corner, corner + rng.uniform(20, 150, (count, 2))])
        shifted = boxes + np.tile(rng.normal(0, 1, (count, 2)) * (1 + 2 * labels[:, None]), 2)
        target.append({"boxes": boxes, "labels": labels})
        pred.append({"boxes": shifted, "labels": labels, "scores": rng.random(count)})
    return {"pred": pred, "target": target, "night": np.arange(size) % 4 == 0}


def regression(size=300):
    target = np.random.default_rng(0).normal(size=size)
    return {"pred": 0.8 * target + np.sin(np.arange(size)) / 3, "target": target}


def patches(size=240, slides=40, seed=0):
    """A DataFrame of patches in no order. Two slides make a patient, and patients lie in sites."""
    rng = np.random.default_rng(seed)
    slide = rng.permutation(np.append(np.arange(slides), rng.integers(slides, size=size - slides)))
    target = slide // 2 % 2
    return pd.DataFrame(
        {
            "probs": np.clip(rng.normal(7 + 2 * target, 4, size).round(), 1, 15) / 16,  # with ties
            "target": target,
            "slide": [f"s{number}" for number in slide],
            "patient": slide // 2,
            "site": slide // 2 % 3,
            "loss": rng.random(size),
        }
    )


def columns_of(frame):
    return {name: np.array(values.tolist()) for name, values in frame.items()}
