"""SQuAD's exact match and token F1, each against the best reference."""

from __future__ import annotations

import operator
import re
import string
from collections import Counter
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from aggregator.metrics.caveats import Caveat
from aggregator.metrics.definition import Context, Metric, Option
from aggregator.metrics.per_sample import mean_of
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import HAS_NAN, Samples, Statistics
from aggregator.metrics.text.other_forms import MEANINGFUL_MARK, caveats_of, unsplit_references
from aggregator.metrics.text.pairs import READS, TASKS, pairs_of
from writer.format.arrays import Array

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:an?|the)\b")
_HIDDEN = Caveat(
    "SQuAD's normalising drops punctuation and articles, which here made different answers match, "
    'as it does "-8" and "8", or "2.75" and "275". Ask for normalize=false to compare the text as '
    "it is."
)
_UNSPLIT = Caveat(
    "The references have a script without spaces, so a whole phrase counted as one word. Put "
    "spaces between the words or characters, or ask for rouge1(tokenizer=unicode).",
    min_share=0.5,
)


def _normalized(text: str) -> str:
    return " ".join(_ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split())


def _token_f1(pred: str, reference: str) -> float:
    said, meant = Counter(pred.split()), Counter(reference.split())
    words = said.total() + meant.total()
    return 2 * (said & meant).total() / words if words else 1.0


def _keeping_meaning(text: str) -> str:
    """Normalises, but spells out meaningful marks, and keeps an answer that would vanish."""
    spelt = MEANINGFUL_MARK.sub(lambda mark: f"x{mark[0].encode().hex()}x", text)
    return _normalized(spelt) or text.lower().strip(string.whitespace + ".()")


def _best(
    score: Callable[[str, str], float],
    normalize: Callable[[str], str],
    pred: str,
    references: list[str],
) -> float:
    # SQuAD 2.0 drops a reference such as "the", which would match saying nothing.
    kept = [*filter(None, map(normalize, references))] or [""]
    return max(map(partial(score, normalize(pred)), kept))


def _scores(name: str, rows: Rows, context: Context) -> Statistics:
    pairs, score = pairs_of(rows), _token_f1 if name == "token_f1" else operator.eq
    values, hidden = np.zeros(len(rows)), np.zeros(len(rows), bool)
    normalized = rows.shared(_normalized, lambda: cache(_normalized))
    for row, (pred, references) in enumerate(pairs.each()):
        if not context.options["normalize"]:
            values[row] = max(score(pred, reference) for reference in references)
            continue
        values[row] = value = _best(score, normalized, pred, references)
        if value and (
            not normalized(pred) or any(map(MEANINGFUL_MARK.search, [pred, *references]))
        ):
            hidden[row] = _best(score, _keeping_meaning, pred, references) < value
    # No references is SQuAD 2.0's question without an answer, so it is not a missing value.
    statistics = {name: values, HAS_NAN: pairs.missing, _HIDDEN: hidden, **caveats_of(rows)}
    return {**statistics, _UNSPLIT: unsplit_references(pairs)} if name == "token_f1" else statistics


def _mean(name: str, samples: Samples, context: Context) -> float:
    return samples.mean(name)


def _mean_by_part(name: str, samples: Samples, context: Context) -> Array:
    return samples.mean_by_part(name)


METRICS = [
    Metric(
        name,
        partial(_scores, name),
        partial(_mean, name),
        TASKS,
        READS,
        options={"normalize": Option(bool, True)},
        summary=summary,
        higher_is_better=True,
        per_sample=mean_of(name),
        reduce_parts=partial(_mean_by_part, name),
    )
    for name, summary in (
        ("exact_match", "The share that equal a reference, after SQuAD's normalisation"),
        ("token_f1", "SQuAD's F1 of shared words"),
    )
]
