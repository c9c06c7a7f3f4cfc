"""Metrics of generative models that need no task: `perplexity`, `pass@k` and `pass^k`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from aggregator.metrics.definition import Context, Option, SampleValues, Undefined
from aggregator.metrics.flags import Mistake
from aggregator.metrics.metric import Metric
from aggregator.metrics.per_sample import mean_of_groups
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import HAS_NAN, Samples, Statistics
from writer.format.arrays import ids_at, sum_by_row
from writer.format.column_types import INTEGERS, NUMBERS, is_leaf, unnest
from writer.format.columns import IGNORED_LABEL
from writer.format.messages import some_of

# From an id's n generations, c of them right, the chance of something among k of them.
Chance = Callable[[int, int, int], float]

# In nats, a little over the loss of a uniform guess from the largest vocabularies.
_GUESSING = 13
_ENOUGH_SAMPLES = 10
_MEANS = (
    "`nll` does not grow with `tokens`, so it looks like each sample's mean loss and not its sum. "
    "Ask for perplexity(nll=mean), or perplexity(nll=sum) if it is the sum."
)
_PADDED = Mistake(
    "Rows of `nll` begin or end with a loss of exactly 0, as padding does. Log each row's count "
    "of `tokens` too.",
    min_share=0.1,
)


def _has_token_counts(context: Context) -> bool:
    return is_leaf(context.columns.get("tokens", "null"), NUMBERS)


def _is_per_token(context: Context) -> bool:
    return unnest(context.columns["nll"])[1] > 0


def _has_token_targets(context: Context) -> bool:
    leaf, depth = unnest(context.columns.get("target", "null"))
    return depth == 1 and is_leaf(leaf, INTEGERS)


def _losses(rows: Rows, context: Context) -> Statistics:
    losses, lengths = rows.flat("nll")
    losses, tokens = losses.astype(np.float64), lengths
    maybe_padded = np.zeros(len(rows), bool)
    if _has_token_counts(context):
        tokens = rows.array("tokens").astype(np.float64)
        scored = sum_by_row(np.abs(losses) > 0, lengths)
        if _is_per_token(context) and ((scored > tokens) & (tokens >= 0)).any():
            raise Undefined(
                "A row of `nll` has more losses than its `tokens` counts. Set the loss to 0 at "
                "padding, or log each sample's sum."
            )
    elif not _is_per_token(context):
        raise Undefined("With one `nll` a sample, it needs each sample's count of `tokens`.")
    elif _has_token_targets(context):
        rows.require_same_shape("nll", "target")
        counted = rows.flat("target")[0] != IGNORED_LABEL
        losses, tokens = np.where(counted, losses, 0), sum_by_row(counted, lengths)
    elif "tokens" in context.columns:
        raise Undefined(
            "`tokens` must be one count a sample, such as mask.sum(1), with `nll` 0 at padding. "
            "Rename it if it means something else."
        )
    else:
        filled = lengths > 0
        ends = np.cumsum(lengths)[filled]
        maybe_padded[filled] = (losses[ends - 1] == 0) | (losses[ends - lengths[filled]] == 0)
    totals = sum_by_row(losses, lengths)
    # A little below 0 is rounding. Far below, these are log-probabilities.
    for name, bad in (("nll", totals < -1e-3 * lengths), ("tokens", tokens < 0)):
        if bad.any():
            rows.refuse(int(bad.argmax()), name, "is negative. Log losses and counts.")
    if context.options["nll"] == "mean" and not _is_per_token(context):
        totals = np.where(tokens == 0, 0, totals * tokens)
    has_nan = np.isnan(totals + tokens)
    return {"nll": totals, "tokens": tokens, _PADDED: maybe_padded, HAS_NAN: has_nan}


def _are_means(samples: Samples) -> bool:
    """Whether the losses are as small as means, and clearly do not grow with the length."""
    nll, tokens = (samples[name][samples["tokens"] > 0] for name in ("nll", "tokens"))
    if len(nll) < _ENOUGH_SAMPLES or nll.mean() > _GUESSING or tokens.min() == tokens.max():
        return False
    # A fitted line has the slope of the loss per token for sums, and about 0 for means.
    x, y = tokens - tokens.mean(), nll - nll.mean()
    slope = (x * y).sum() / (x * x).sum()
    error = np.sqrt(np.square(y - slope * x).sum() / (len(nll) - 2) / (x * x).sum())
    rate = nll.sum() / tokens.sum()
    return bool(slope < min(rate / 3, rate - 4 * error))


def _perplexity(samples: Samples, context: Context) -> float:
    is_undeclared = context.options["nll"] is None and not _is_per_token(context)
    if is_undeclared and next(samples.by_range(_are_means)):  # one range is plenty to judge by
        raise Undefined(_MEANS)
    return float(np.exp(samples.mean("nll", per="tokens")))


def _own_perplexity(samples: Samples, context: Context) -> SampleValues:
    return SampleValues(np.exp(samples["nll"] / samples["tokens"]))


def _correct(rows: Rows, context: Context) -> Statistics:
    if not is_leaf(context.columns["correct"], NUMBERS):
        raise Undefined("It needs `correct` as one true or false for each generation.")
    correct = rows.array("correct").astype(np.float64)
    has_nan = np.isnan(correct)
    if (bad := (correct != 0) & (correct != 1) & ~has_nan).any():
        rows.refuse(int(bad.argmax()), "correct", "must be true or false, or 1 or 0.")
    return {"correct": correct == 1, HAS_NAN: has_nan}


def _any_right(n: int, c: int, k: int) -> float:
    return 1 - math.comb(n - c, k) / math.comb(n, k)


def _all_right(n: int, c: int, k: int) -> float:
    return math.comb(c, k) / math.comb(n, k)


def _chances(chance: Chance, samples: Samples, context: Context) -> list[float]:
    groups = samples.groups_of(samples.index)
    k, draws = context.options["k"], groups.sizes
    if (short := np.flatnonzero(draws < k)).size:
        named = some_of(ids_at(samples.index, groups.starts[short[:8]]), len(short))
        raise Undefined(f"It needs {k} generations for each id, but ids {named} have fewer.")
    pairs = zip(draws.tolist(), sum_by_row(samples["correct"], draws).tolist(), strict=True)
    return [chance(n, c, k) for n, c in pairs]


def _mean_chance(chance: Chance, samples: Samples, context: Context) -> float:
    return math.fsum(chances := _chances(chance, samples, context)) / len(chances)


def _own_chances(chance: Chance, samples: Samples, context: Context) -> SampleValues:
    return mean_of_groups(_chances(chance, samples, context), samples.groups_of(samples.index))


METRICS = [
    Metric(
        "perplexity",
        _losses,
        _perplexity,
        reads=("nll", "tokens", "target"),
        needs_one_of=("nll",),
        options={"nll": Option(str, choices=("sum", "mean"), describes_data=True)},
        summary="exp(total loss / total tokens)",
        per_sample=_own_perplexity,
        higher_is_better=False,
    ),
    *(
        Metric(
            name,
            _correct,
            partial(_mean_chance, chance),
            reads=("correct",),
            needs_one_of=("correct",),
            options={"k": Option(int, minimum=1, reduce_only=True)},
            weighted=False,
            summary=f"The unbiased chance that {event} right",
            per_sample=partial(_own_chances, chance),
            higher_is_better=True,
        )
        for name, chance, event in (
            ("pass", _any_right, "one of k generations is"),
            ("pass^", _all_right, "all of k generations are"),
        )
    ),
]


def usual(context: Context) -> list[str]:
    language = "nll" in context.columns and (_is_per_token(context) or _has_token_counts(context))
    sampled = {"correct", "draw"} <= context.columns.keys()
    return ["perplexity"] * language + ["pass@1"] * sampled
