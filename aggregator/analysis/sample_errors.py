"""Counts each sample's errors, to break ties between samples with the same value."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from aggregator.metrics.classification.items import UNKNOWN
from aggregator.metrics.coco.figures import count_objects, count_unmatched
from aggregator.metrics.definition import Context
from aggregator.metrics.nuscenes.rules import ERRORS_AT
from aggregator.metrics.retrieval import Query
from aggregator.metrics.samples import Samples
from aggregator.metrics.text.pairs import pairs_of
from aggregator.planning.plan import Planned
from writer.format.arrays import Array, lengths_of, sum_by_row

_ROWS_PER_CHUNK = 1 << 12


class Errors(NamedTuple):
    """A way to count errors, and what they are called."""

    noun: str
    in_each: Callable[[Samples, Context], Array]


def errors_of(planned: Planned, samples: Samples) -> Errors | None:
    """Finds what can be counted in these samples of a task's measure, if anything."""
    name = planned.metric.name
    if name == "accuracy":
        target = samples.source.statistics["target"]
        if not (target.ndim > 1 if isinstance(target, np.ndarray) else _is_list(target)):
            return None
    return None if name == "ndcg" and "ranks" not in samples else _BY_METRIC.get(name)


def has_only_false(planned: Planned, samples: Samples) -> Array:
    """Flags the images or frames that have predictions but nothing to find, and so no AP."""
    if planned.metric.name == "nuscenes_map":
        return np.asarray((lengths_of(samples["score"]) > 0) & ~samples["targets"].any(axis=1))
    if "detection" in planned.metric.tasks:
        found, truth = count_objects(samples, planned.context)
        return np.asarray((found > 0) & (truth == 0))
    return np.zeros(len(samples), bool)


def _is_list(values: pa.Array) -> bool:
    return bool(pa.types.is_list(values.type))


def _labels(samples: Samples, context: Context) -> Array:
    if isinstance(target := samples["target"], np.ndarray):
        return np.asarray(((samples["pred"] != target) & (target != UNKNOWN)).sum(axis=1))
    return sum_by_row(samples.items("pred")[0] != samples.items("target")[0], lengths_of(target))


def _words(samples: Samples, context: Context) -> Array:
    def differing(pred: str, reference: str) -> int:
        words = Counter(pred.lower().split())
        words.subtract(reference.lower().split())
        return sum(map(abs, words.values()))

    return np.array(
        [
            min(differing(pred, one) for one in references)
            for rows, _ in samples.reread(_ROWS_PER_CHUNK)
            for pred, references in pairs_of(rows).each()
        ]
    )


def _entities(samples: Samples, context: Context) -> Array:
    actual, predicted, hits = (lengths_of(samples[n]) for n in ("actual", "predicted", "hits"))
    return np.asarray(actual + predicted - 2 * hits)


def _pixels(samples: Samples, context: Context) -> Array:
    wrong = samples.items("actual")[0] - samples.items("both")[0]
    return sum_by_row(wrong, lengths_of(samples["both"]))


def _boxes_3d(samples: Samples, context: Context) -> Array:
    found = lengths_of(samples["score"])
    hits = sum_by_row((samples.items("matched")[0] >> ERRORS_AT & 1).astype(np.int64), found)
    return np.asarray(found + samples["targets"].sum(axis=1) - 2 * hits)


def _documents(samples: Samples, context: Context) -> Array:
    queries = map(Query, *(samples[name].to_pylist() for name in Query._fields))
    return np.array([one.relevant - one.found_within(context.options["k"]) for one in queries])


_BY_METRIC = {
    "accuracy": Errors("wrong labels", _labels),
    "rouge1": Errors("differing words", _words),
    "entity_f1": Errors("missed and false entities", _entities),
    "miou": Errors("wrong pixels", _pixels),
    "coco_ap": Errors("unmatched boxes", count_unmatched),
    "coco_mask_ap": Errors("unmatched masks", count_unmatched),
    "nuscenes_map": Errors("unmatched boxes", _boxes_3d),
    "ndcg": Errors("missed documents", _documents),
}
