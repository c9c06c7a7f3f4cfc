"""Regression metrics, equal to scikit-learn's and SciPy's.

With [B, D] values, `rmse` and `r2` are means over the D outputs, as in scikit-learn. Values with
more dimensions, such as depth maps, are one pool of numbers for `mse`, `rmse` and `mae`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from aggregator.metrics.definition import Context, Undefined
from aggregator.metrics.flags import AS_LOGGED, OR_AS_LOGGED, Mistake, among, is_meant
from aggregator.metrics.metric import Metric
from aggregator.metrics.per_sample import mean_metric
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import HAS_NAN, RANGE_ROWS, Samples, Statistics
from writer.format import arrays
from writer.format.arrays import Array, regular_array, sum_by_row
from writer.format.column_types import unnest
from writer.format.columns import IGNORED_LABEL

_TASKS, _READS = ("regression",), ("pred", "target")
_VALUES_PER_RANGE = 1 << 18
_NEEDS_OUTPUTS = "It needs pred and target as [B], or as [B, D] with one D throughout."

_NEAR = 20
_MARKED = Mistake(
    f"A target of {IGNORED_LABEL} is far more common than the values near it, so it is padding "
    f"or marks a missing value. Leave those out before logging. {OR_AS_LOGGED}",
    min_share=0.5,
)


def _depth(context: Context) -> int:
    return max(unnest(context.columns[name])[1] for name in _READS)


def _read(rows: Rows) -> tuple[Array, Array, Array]:
    rows.require_same_shape("pred", "target")
    (pred, counts), (target, _) = rows.flat("pred"), rows.flat("target")
    return pred.astype(np.float64), target.astype(np.float64), counts


def target_mistakes(rows: Rows, context: Context) -> Statistics:
    def find() -> Statistics:
        target, counts = rows.flat("target")
        marks = sum_by_row(target == IGNORED_LABEL, counts)
        is_near = (target >= IGNORED_LABEL - _NEAR) & (target <= IGNORED_LABEL + _NEAR)
        # Only whole numbers show how often a real target is exactly -100.
        is_near[is_near] = target[is_near] % 1 == 0
        near = sum_by_row(is_near, counts)
        return {_MARKED: among(near > 0, 2 * marks >= near)}

    return {} if is_meant(context) else rows.shared(target_mistakes, find)


def _errors(rows: Rows, context: Context) -> Statistics:
    pred, target, counts = _read(rows)
    errors = pred - target
    absolute = sum_by_row(np.abs(errors), counts)
    squared = sum_by_row(np.square(errors), counts)
    sums = {"absolute": absolute, "squared": squared, "count": counts}
    return {**sums, HAS_NAN: np.isnan(absolute), **target_mistakes(rows, context)}


def _values(rows: Rows, context: Context) -> Statistics:
    if _depth(context) > 1:
        return _errors(rows, context)  # too large to keep
    pred, target, counts = _read(rows)
    return {
        "pred": arrays.lists_of(arrays.from_numpy(pred), counts),
        "target": arrays.lists_of(arrays.from_numpy(target), counts),
        HAS_NAN: sum_by_row(np.isnan(pred - target), counts) > 0,
        **target_mistakes(rows, context),
    }


def _outputs(samples: Samples) -> tuple[Array, Array]:
    """Predictions and targets as [samples, outputs]."""
    if "pred" in samples:
        pred, target = regular_array(samples["pred"]), regular_array(samples["target"])
        if pred is not None and target is not None:
            return pred, target
    raise Undefined(_NEEDS_OUTPUTS)


def _by_range(samples: Samples, work: Callable[[Samples], Any]) -> Iterator[Any]:
    """Takes fewer samples at a time the more outputs they have."""
    outputs = samples.length_of_first("pred") if "pred" in samples else 1
    return samples.by_range(work, max(1, min(RANGE_ROWS, _VALUES_PER_RANGE // max(1, outputs))))


def _require_outputs(samples: Samples) -> None:
    if len(set(_by_range(samples, lambda some: _outputs(some)[0].shape[1]))) > 1:
        raise Undefined(_NEEDS_OUTPUTS)


def _averages(samples: Samples, terms: Callable[[Array, Array], Iterable[Array]]) -> Array:
    """The weighted mean, for each output, of each of the `terms` of prediction and target."""

    def add_up(some: Samples) -> Array:
        weight = 1.0 if some.weight is None else some.weight[:, None]
        return np.array([(term * weight).sum(axis=0) for term in terms(*_outputs(some))])

    return np.asarray(reduce(np.add, _by_range(samples, add_up)) / samples.total_weight)


def _rmse(samples: Samples, context: Context) -> float:
    if "squared" in samples:
        return math.sqrt(samples.mean("squared", per="count"))
    try:
        _require_outputs(samples)
    except Undefined:
        squares, count = reduce(np.add, _by_range(samples, _pooled_squares))
        return math.sqrt(float(squares) / float(count))
    return float(
        np.sqrt(_averages(samples, lambda pred, target: [np.square(pred - target)])).mean()
    )


def _pooled_squares(samples: Samples) -> Array:
    (pred, weight), (target, _) = samples.items("pred"), samples.items("target")
    weight = np.ones(len(pred)) if weight is None else weight
    return np.array([(np.square(pred - target) * weight).sum(), weight.sum()])


class _Moments(NamedTuple):
    """For each output, the variances and the covariance, and the mean squared error."""

    pred: Array
    target: Array
    both: Array
    error: Array
    constant: Mapping[str, bool]

    def require_varying(self, *sides: str) -> None:
        for side in filter(self.constant.get, sides):
            raise Undefined(f"The {side} are constant.")

    def correlation(self) -> float:
        self.require_varying("predictions", "targets")
        return float(np.clip(self.both / (np.sqrt(self.pred) * np.sqrt(self.target)), -1, 1).mean())


def _moments(samples: Samples) -> _Moments:
    def extremes(some: Samples) -> Array:
        """The highest of each side and of its negation."""
        counted = True if some.weight is None else (some.weight > 0)[:, None]
        sides = (sign * side for side in _outputs(some) for sign in (1, -1))
        return np.array([side.max(axis=0, where=counted, initial=-np.inf) for side in sides])

    def compute() -> _Moments:
        _require_outputs(samples)
        highest = reduce(np.maximum, _by_range(samples, extremes))
        constant = (highest[::2] == -highest[1::2]).any(axis=1).tolist()
        means = _averages(samples, lambda pred, target: (pred, target))

        def products(pred: Array, target: Array) -> Iterable[Array]:
            x, y = pred - means[0], target - means[1]
            return x * x, y * y, x * y, np.square(pred - target)

        xx, yy, xy, error = _averages(samples, products)
        return _Moments(
            xx, yy, xy, error, dict(zip(("predictions", "targets"), constant, strict=True))
        )

    return samples.shared(_moments, compute)


def _r2(samples: Samples, context: Context) -> float:
    moments = _moments(samples)
    moments.require_varying("targets")
    return float(np.mean(1 - moments.error / moments.target))


def _pearson(samples: Samples, context: Context) -> float:
    return _moments(samples).correlation()


def _ranks(values: Array) -> Array:
    """Each value's rank, from 1. Tied values share the mean of their ranks."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - (counts - 1) / 2)[inverse])


def _spearman(samples: Samples, context: Context) -> float:
    pred, target = (np.apply_along_axis(_ranks, 0, values) for values in _outputs(samples))
    x, y = pred - pred.mean(axis=0), target - target.mean(axis=0)
    xx, yy, xy = ((a * b).mean(axis=0) for a, b in ((x, x), (y, y), (x, y)))
    constant = {"predictions": not xx.all(), "targets": not yy.all()}
    return _Moments(xx, yy, xy, xx + yy - 2 * xy, constant).correlation()


_mean_error = partial(
    mean_metric, tasks=_TASKS, reads=_READS, options=AS_LOGGED, higher_is_better=False
)
_define = partial(Metric, tasks=_TASKS, reads=_READS, options=AS_LOGGED, higher_is_better=True)
METRICS = [
    _mean_error("mse", _errors, "squared", summary="Mean squared error"),
    _define("rmse", _values, _rmse, summary="Root mean squared error", higher_is_better=False),
    _mean_error("mae", _errors, "absolute", summary="Mean absolute error"),
    _define("r2", _values, _r2, summary="Coefficient of determination"),
    _define("pearson", _values, _pearson, summary="Linear correlation"),
    _define("spearman", _values, _spearman, weighted=False, summary="Rank correlation"),
]


def usual(context: Context) -> list[str]:
    ranks = [] if "weight" in context.columns else ["spearman"]
    return ["mse", "rmse", "mae", *(["r2", "pearson", *ranks] if _depth(context) <= 1 else [])]
