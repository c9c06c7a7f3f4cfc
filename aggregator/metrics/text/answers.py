"""SQuAD's exact match and token F1, each against the best reference."""

from __future__ import annotations

import re
import string
from collections import Counter
from functools import partial

import numpy as np

from aggregator.metrics.definition import Context, Metric, Option
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import HAS_NAN, Samples, Statistics
from aggregator.metrics.text.pairs import READS, TASKS, pairs_of

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:an?|the)\b")


def _normalized(text: str) -> str:
    return " ".join(_ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split())


def _token_f1(pred: str, reference: str) -> float:
    said, meant = Counter(pred.split()), Counter(reference.split())
    words = said.total() + meant.total()
    return 2 * (said & meant).total() / words if words else 1.0


def _scores(rows: Rows, context: Context) -> Statistics:
    pairs, exact, f1 = pairs_of(rows), [], []
    for pred, references in pairs.each():
        if context.options["normalize"]:
            pred = _normalized(pred)
            # SQuAD 2.0 drops a reference such as "the", which would match saying nothing.
            references = [*filter(None, map(_normalized, references))] or [""]
        exact.append(pred in references)
        f1.append(max(_token_f1(pred, reference) for reference in references))
    # No references is SQuAD 2.0's question without an answer, so it is not a missing value.
    return {"exact_match": np.array(exact, bool), "token_f1": np.array(f1), HAS_NAN: pairs.missing}


def _mean(name: str, samples: Samples, context: Context) -> float:
    return samples.mean(name)


METRICS = [
    Metric(
        name,
        _scores,
        partial(_mean, name),
        TASKS,
        READS,
        options={"normalize": Option(bool, True)},
        summary=summary,
    )
    for name, summary in (
        ("exact_match", "The share that equal a reference, after SQuAD's normalisation"),
        ("token_f1", "SQuAD's F1 of shared words"),
    )
]
