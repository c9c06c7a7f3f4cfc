"""Each sample's own value, for the metrics that are a share of right labels."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from aggregator.metrics.classification.class_counts import number_names
from aggregator.metrics.classification.items import UNKNOWN
from aggregator.metrics.definition import Context, SampleValues
from aggregator.metrics.flags import NO_ANSWER
from aggregator.metrics.samples import Samples
from writer.format.arrays import Array, lengths_of, sum_by_row


def right_on_every_label(samples: Samples) -> Array:
    right = ((samples["pred"] == samples["target"]) | (samples["target"] == UNKNOWN)).all(axis=1)
    return np.asarray(right & ~samples.flags(NO_ANSWER) if samples.may_have(NO_ANSWER) else right)


def share_right(samples: Samples, context: Context) -> SampleValues:
    target = samples["target"]
    if isinstance(target, np.ndarray) and target.ndim > 1:
        right = right_on_every_label(samples)
    elif isinstance(target, np.ndarray) or pa.types.is_list(target.type):
        return _right_among(samples, np.ones(len(samples.items("target")[0]), bool))
    else:
        right = np.equal(*number_names(samples)[1:])
    return SampleValues(right.astype(np.float64), np.ones(len(right)))


def wrong_labels(samples: Samples, context: Context) -> Array:
    if isinstance(target := samples["target"], np.ndarray) and target.ndim > 1:
        return np.asarray(((samples["pred"] != target) & (target != UNKNOWN)).sum(axis=1))
    own = share_right(samples, context)
    return np.asarray(np.round((1 - own.values) * own.counts))


def share_right_where(side: str, is_one: bool, samples: Samples, context: Context) -> SampleValues:
    """Of binary labels, counts only those whose `side`, "target" or "pred", is 1 or is not."""
    return _right_among(samples, (samples.items(side)[0] == 1) == is_one)


def _right_among(samples: Samples, counted: Array) -> SampleValues:
    right = (samples.items("pred")[0] == samples.items("target")[0]) & counted
    if not isinstance(target := samples["target"], np.ndarray):
        right, counted = (sum_by_row(one, lengths_of(target)) for one in (right, counted))
    return SampleValues(right / counted, counted)
