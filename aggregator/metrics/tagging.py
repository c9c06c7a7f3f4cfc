"""Entity precision, recall and F1 from sequences of tags, equal to seqeval's."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import compress, pairwise

import numpy as np
import pyarrow as pa

from aggregator.metrics.caveats import Caveat, among
from aggregator.metrics.definition import Context, Metric, Option, Outcome, SampleValues, Undefined
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import HAS_NAN, Samples, Statistics
from writer.format import arrays
from writer.format.arrays import Array, ids_at
from writer.format.messages import some_of

__all__ = ["METRICS", "usual"]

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
_OTHER_SCHEME = Caveat(
    "Some tags in the targets form no entity under this scheme, and were left out, as seqeval "
    "leaves them. Check that `strict` names the targets' scheme.",
    min_share=0.2,
)


def _type_of(tag: str) -> str:
    return tag[2:] or "_"


def _fits(tag: str, scheme: _Scheme) -> bool:
    return bool(tag) and tag[0] in scheme.prefixes and tag[1:2] in ("", "-")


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


def _entities_of_any_tags(tags: Sequence[str]) -> set[tuple[int, int, str]] | None:
    """Reads tags outside the scheme as seqeval's default mode does.

    Returns None where seqeval fails, or would take an entity's start from an earlier sample.
    """
    if not all(tags):
        return None
    found, start = set(), None
    parsed = [(tag[0], tag[1:].split("-", 1)[-1] or "_") for tag in ["O", *tags, "O"]]
    for place, ((before, kind), (after, next_kind)) in enumerate(pairwise(parsed)):
        step, changes = before + after, kind != next_kind
        if re.match("[ES]|[BI][BSO]", step) or (changes and before not in "O."):
            if start is None:
                return None
            found.add((start, place, kind))
        if re.match(".[BS]|[ESO][EI]", step) or (changes and after not in "O."):
            start = place
    return found


def _lists_of_text(lists: Sequence[Sequence[str]]) -> pa.Array:
    texts = arrays.from_text([text for texts in lists for text in texts])
    return arrays.lists_of(texts, np.array([len(one) for one in lists], np.int64))


def _entity_types(rows: Rows, context: Context) -> Statistics:
    """The type of each entity that a sample has, predicts and gets right."""
    strict = context.options["strict"]
    scheme = _SCHEMES[strict]
    missing, unreadable, has_entity_tags, left_out = np.zeros((4, len(rows)), bool)
    actual, predicted, hits, foreign = ([list[str]() for _ in missing] for _ in range(4))
    for row, (pred, target) in enumerate(zip(*map(rows.values, _READS), strict=True)):
        if pred is None or target is None:
            missing[row] = True
            continue
        if len(pred) != len(target):
            problem = f"has {len(pred)} tags where 'target' has {len(target)}."
            fix = "Give both one tag a word. If they are words of a text, join them into a string."
            rows.refuse(row, "pred", f"{problem} {fix}")
        missing[row] = None in (tags := {*pred, *target})
        foreign[row] = sorted(tag for tag in tags - {None} if not _fits(tag, scheme))
        if missing[row]:
            continue
        has_entity_tags[row] = any(tag[:1] != "O" and _fits(tag, scheme) for tag in {*target})
        said = meant = None
        if not foreign[row]:
            said, meant = set(_entities(pred, scheme)), set(_entities(target, scheme))
            covered = sum(end - start for start, end, _ in meant)
            left_out[row] = covered < sum(tag[0] != "O" for tag in target)
        elif strict == "false":
            said, meant = _entities_of_any_tags(pred), _entities_of_any_tags(target)
        if said is None or meant is None:
            unreadable[row] = True
            continue
        for types, entities in ((actual, meant), (predicted, said), (hits, said & meant)):
            types[row] = sorted(kind for _, _, kind in entities)
    lists = {"actual": actual, "predicted": predicted, "hits": hits, "foreign": foreign}
    return {
        HAS_NAN: missing,
        "unreadable": unreadable,
        "has_entity_tags": has_entity_tags,
        _OTHER_SCHEME: among(has_entity_tags, left_out),
        **{name: _lists_of_text(one) for name, one in lists.items()},
    }


def _check_tags(samples: Samples, strict: str) -> str | None:
    """Words the tags that lie outside the scheme. Raises `Undefined` if they leave no value."""
    rows = np.flatnonzero(arrays.lengths_of(samples["foreign"]))
    if not len(rows):
        return None
    tags = some_of(sorted(samples["foreign"].flatten().unique().to_pylist()))
    prefixes = ", ".join(f"{prefix}-" for prefix in _SCHEMES[strict].prefixes[:-1])
    problem = (
        f"A tag must be O, or one of {prefixes} and a type, but found {tags}, first at id "
        f"{ids_at(samples.index, rows[:1])[0]!r}. Leave padding out, or name the tags' "
        "scheme, as in entity_f1(strict=BILOU)."
    )
    # With no tag of the scheme in any target, these are words, ids or parts of speech.
    if samples["unreadable"].any() or not samples["has_entity_tags"].any():
        raise Undefined(problem)
    return f"{problem} This is seqeval's value, which takes their first letter as the prefix."


def _note(samples: Samples, context: Context, *others: str | None) -> str | None:
    kinds, counts = samples.shared(_count, lambda: _count(samples))
    notes = [*others, _check_tags(samples, context.options["strict"])]
    said, meant = ({*compress(kinds, counts[name])} for name in ("predicted", "actual"))
    if said and meant and not said & meant:
        notes.append(
            f"The predicted types ({some_of(sorted(said))}) are none of the targets' "
            f"({some_of(sorted(meant))}). Spell them in the same way."
        )
    return " ".join(filter(None, notes)) or None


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


def _fraction(ratio: str, samples: Samples, context: Context) -> tuple[list[str], Array, Array]:
    _check_tags(samples, context.options["strict"])
    kinds, counts = samples.shared(_count, lambda: _count(samples))
    return kinds, counts["hits"], np.mean([counts[name] for name in _RATIOS[ratio][0]], axis=0)


def _averaged(ratio: str, samples: Samples, context: Context) -> Outcome:
    kinds, hits, out_of = _fraction(ratio, samples, context)
    average, where = context.options["average"], _RATIOS[ratio][1]
    if not out_of.any():
        raise Undefined(f"No entity is {where}.")
    if average == "micro":
        return Outcome(float(hits.sum() / out_of.sum()), note=_note(samples, context))
    weights = (
        np.ones(len(kinds)) if average == "macro" else _fraction("recall", samples, context)[2]
    )
    if not weights.any():
        raise Undefined("No entity is in the targets.")
    zeroed = [kinds[at] for at in np.flatnonzero((out_of == 0) & (weights > 0))]
    note = f"Counts as 0, as seqeval does, each type that is never {where}: {some_of(zeroed)}."
    value = np.average(np.where(out_of > 0, hits / out_of, 0), weights=weights)
    return Outcome(float(value), note=_note(samples, context, note if zeroed else None))


def _per_type(ratio: str, samples: Samples, context: Context) -> Outcome:
    kinds, hits, out_of = _fraction(ratio, samples, context)
    if not kinds:
        raise Undefined("No entity is predicted or in the targets.")
    never = Undefined(f"The type is never {_RATIOS[ratio][1]}.")
    each = zip(kinds, hits.tolist(), out_of.tolist(), strict=True)
    parts = {kind: hit / total if total else never for kind, hit, total in each}
    return Outcome(parts=parts, note=_note(samples, context))


def _own_f1(samples: Samples, context: Context) -> SampleValues | None:
    if context.options["average"] != "micro":
        return None
    actual, predicted, hits = (
        arrays.lengths_of(samples[n]) for n in ("actual", "predicted", "hits")
    )
    are_tags = samples["has_entity_tags"] | (arrays.lengths_of(samples["foreign"]) == 0)
    return SampleValues(np.where(are_tags, 2 * hits / (actual + predicted), np.nan))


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
    )
    for suffix, reduce, options, summary in (
        ("", _averaged, _AVERAGE, ""),
        ("_per_type", _per_type, {}, ", for each type"),
    )
    for ratio in _RATIOS
]


def usual(context: Context) -> list[str]:
    names = ["entity_precision", "entity_recall", "entity_f1", "entity_f1_per_type"]
    return names if context.task in _TASKS else []
