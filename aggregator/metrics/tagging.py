"""Entity precision, recall and F1 from sequences of tags, equal to seqeval's."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import Context, Option, Outcome, SampleValues, Undefined
from aggregator.metrics.flags import NO_ANSWER, Fact, Mistake, among
from aggregator.metrics.metric import Metric
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import HAS_NAN, Samples, Statistics
from writer.format import arrays
from writer.format.arrays import Array
from writer.format.messages import some_of

_TASKS, _READS = ("tagging",), ("pred", "target")


@dataclass(frozen=True, eq=False)
class _Scheme:
    """The steps from one tag to the next that start, continue and properly end an entity.

    A step is both prefixes, then `=` if the types agree and `!` if not: B-PER to I-LOC is `BI!`.
    """

    prefixes: str
    starts: str
    continues: str
    ends: str


_SCHEMES = {
    "false": _Scheme("BIESO", ".[BIES].", "[BI][IE]=", "..."),
    "IOB1": _Scheme("BIO", "[OB]I.|II!|[IB]B=", "[BI]I=", "[BI]O.|[BI]I!|IB.|BB="),
    "IOB2": _Scheme("BIO", ".B.", "[BI]I=", "..."),
    "IOE1": _Scheme("IEO", "[OE]I.|II!|EE=", "I[IE]=", "I[IE]!|IO.|E[IE]="),
    "IOE2": _Scheme("IEO", "[OE][IE].|I[IE]!", "I[IE]=", "E.."),
    "IOBES": _Scheme("BIESO", ".[BS].", "[BI][IE]=", "[ES].."),
    "BILOU": _Scheme("BILUO", ".[BU].", "[BI][IL]=", "[LU].."),
}
# Each ratio is the hits over the mean of these counts, and then what it means if they are 0.
_RATIOS = {
    "precision": (("predicted",), "predicted"),
    "recall": (("actual",), "in the targets"),
    "f1": (("predicted", "actual"), "predicted or in the targets"),
}
_NOT_A_TAG = (
    "has tags other than O and those of the scheme, such as B-PER. Log the tags' names without "
    "padding, or name their scheme, as in entity_f1(strict=BILOU)."
)
_FOREIGN_TARGET = Mistake(f"`target` {_NOT_A_TAG}")
_FOREIGN_PREDS = Mistake(f"`pred` {_NOT_A_TAG}", min_share=0.5)
_STRAY_PRED = Fact("A predicted tag that is not of the scheme counts as O.")
_OTHER_SCHEME = Mistake(
    "Many tags in `target` form no entity under this scheme. Name the targets' own in strict=, or "
    "leave that option out.",
    min_share=0.2,
)
_LEFT_OUT = Fact("Tags in `target` that form no entity under this scheme are left out.")


def _type_of(tag: str) -> str:
    return tag[2:] or "_"


def _within(scheme: _Scheme, tags: Sequence[str | None]) -> list[str]:
    """Puts O in place of whatever is no tag of the scheme."""
    return [t if t and t[0] in scheme.prefixes and t[1:2] in ("", "-") else "O" for t in tags]


@lru_cache(maxsize=1 << 16)
def _step(scheme: _Scheme, before: str, after: str) -> tuple[bool, ...]:
    step = f"{before[0]}{after[0]}{'=' if _type_of(before) == _type_of(after) else '!'}"
    return tuple(
        bool(re.fullmatch(p, step)) for p in (scheme.starts, scheme.continues, scheme.ends)
    )


def _entities(tags: Sequence[str], scheme: _Scheme) -> Iterator[tuple[int, int, str]]:
    start = None
    for place, (before, after) in enumerate(pairwise(["O", *tags, "O"])):
        starts, continues, ends = _step(scheme, before, after)
        if start is not None:
            if continues:
                continue
            if ends:
                yield start, place, _type_of(before)
        start = place if starts else None


def _lists_of_text(lists: Sequence[Sequence[str]]) -> pa.Array:
    texts = arrays.from_text([text for texts in lists for text in texts])
    return arrays.lists_of(texts, np.array([len(one) for one in lists], np.int64))


def _entity_types(rows: Rows, context: Context) -> Statistics:
    """The type of each entity that a sample has, predicts and gets right."""
    scheme = _SCHEMES[context.options["strict"]]
    missing, unanswered, foreign, stray, says_any, has_any, left_out = np.zeros(
        (7, len(rows)), bool
    )
    actual, predicted, hits = ([list[str]() for _ in missing] for _ in range(3))
    for row, (pred, target) in enumerate(zip(*map(rows.values, _READS), strict=True)):
        if target is None or None in target:
            missing[row] = True
            continue
        if pred is None:
            unanswered[row], pred = True, ["O"] * len(target)
        if len(pred) != len(target):
            problem = f"has {len(pred)} tags where 'target' has {len(target)}."
            fix = "Give both one tag a word. If they are words of a text, join them into a string."
            rows.refuse(row, "pred", f"{problem} {fix}")
        pred_tags, target_tags = _within(scheme, pred), _within(scheme, target)
        said, meant = set(_entities(pred_tags, scheme)), set(_entities(target_tags, scheme))
        stray[row], foreign[row] = pred_tags != pred, target_tags != target
        says_any[row] = bool(said) or stray[row]
        has_any[row] = tagged = sum(tag[0] != "O" for tag in target_tags)
        left_out[row] = sum(end - start for start, end, _ in meant) < tagged
        for types, entities in ((actual, meant), (predicted, said), (hits, said & meant)):
            types[row] = sorted(kind for _, _, kind in entities)
    lists = {"actual": actual, "predicted": predicted, "hits": hits}
    return {
        HAS_NAN: missing,
        NO_ANSWER: unanswered,
        _FOREIGN_TARGET: foreign,
        _FOREIGN_PREDS: among(says_any, stray),
        _STRAY_PRED: stray,
        _OTHER_SCHEME: among(has_any, left_out),
        _LEFT_OUT: left_out,
        **{name: _lists_of_text(one) for name, one in lists.items()},
    }


def _count(samples: Samples) -> tuple[list[str], dict[str, Array]]:
    """The types that occur, in order, and each one's weighted counts."""
    totals = {}
    for name in ("actual", "predicted", "hits"):
        types, lengths = (
            samples[name].flatten().dictionary_encode(),
            arrays.lengths_of(samples[name]),
        )
        weight = None if samples.weight is None else np.repeat(samples.weight, lengths)
        sums = np.bincount(arrays.to_numpy(types.indices), weight).tolist()
        totals[name] = dict(zip(types.dictionary.to_pylist(), sums, strict=True))
    kinds = sorted({kind for one in totals.values() for kind, total in one.items() if total})
    return kinds, {n: np.array([one.get(k, 0) for k in kinds], float) for n, one in totals.items()}


def _fraction(ratio: str, samples: Samples) -> tuple[list[str], Array, Array]:
    kinds, counts = samples.shared(_count, lambda: _count(samples))
    return kinds, counts["hits"], np.mean([counts[name] for name in _RATIOS[ratio][0]], axis=0)


def _averaged(ratio: str, samples: Samples, context: Context) -> Outcome:
    kinds, hits, out_of = _fraction(ratio, samples)
    average, where = context.options["average"], _RATIOS[ratio][1]
    if not out_of.any():
        raise Undefined(f"No entity is {where}.")
    if average == "micro":
        return Outcome(float(hits.sum() / out_of.sum()))
    weights = np.ones(len(kinds)) if average == "macro" else _fraction("recall", samples)[2]
    if not weights.any():
        raise Undefined("No entity is in the targets.")
    zeroed = [kinds[at] for at in np.flatnonzero((out_of == 0) & (weights > 0))]
    note = f"Each type that is never {where} counts as 0: {some_of(zeroed)}."
    value = np.average(np.where(out_of > 0, hits / out_of, 0), weights=weights)
    return Outcome(float(value), note=note if zeroed else None)


def _per_type(ratio: str, samples: Samples, context: Context) -> Outcome:
    kinds, hits, out_of = _fraction(ratio, samples)
    if not kinds:
        raise Undefined("No entity is predicted or in the targets.")
    never = Undefined(f"The type is never {_RATIOS[ratio][1]}.")
    each = zip(kinds, hits.tolist(), out_of.tolist(), strict=True)
    parts = {kind: hit / total if total else never for kind, hit, total in each}
    return Outcome(parts=parts)


def _own_f1(samples: Samples, context: Context) -> SampleValues | None:
    if context.options["average"] != "micro":
        return None
    hits = 2 * arrays.lengths_of(samples["hits"])
    return SampleValues(hits / (hits + _missed_and_false(samples, context)))


def _missed_and_false(samples: Samples, context: Context) -> Array:
    actual, found, hits = (arrays.lengths_of(samples[n]) for n in ("actual", "predicted", "hits"))
    return np.asarray(actual + found - 2 * hits)


_STRICT = {"strict": Option(str, "false", [*_SCHEMES])}
_AVERAGE = {"average": Option(str, "micro", ("micro", "macro", "weighted"), reduce_only=True)}

METRICS = [
    Metric(
        f"entity_{ratio}{suffix}",
        _entity_types,
        partial(reduce, ratio),
        _TASKS,
        _READS,
        options={**options, **_STRICT},
        summary=f"{ratio.capitalize()} of whole entities{summary}",
        higher_is_better=True,
        per_sample=_own_f1 if (ratio, suffix) == ("f1", "") else None,
        errors=_missed_and_false,
    )
    for suffix, reduce, options, summary in (
        ("", _averaged, _AVERAGE, ""),
        ("_per_type", _per_type, {}, ", for each type"),
    )
    for ratio in _RATIOS
]


def usual(context: Context) -> list[str]:
    return ["entity_precision", "entity_recall", "entity_f1", "entity_f1_per_type"]
