"""Exact match and token F1, each against the best reference, and SQuAD's forms of both."""

from __future__ import annotations

import operator
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from aggregator.metrics.definition import Context, Option
from aggregator.metrics.flags import AS_LOGGED, Fact, Mistake
from aggregator.metrics.per_sample import mean_metric
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import HAS_NAN, Statistics
from aggregator.metrics.text.extraction import Extraction
from aggregator.metrics.text.mistakes import UNSPLIT, WORDS, mistakes_in
from aggregator.metrics.text.pairs import READS, TASKS, pairs_of
from aggregator.metrics.text.tokenizers import spaced

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:an?|the)\b")

_NOT_FOUND = Fact("A `pred` in which no answer was found counts as wrong.")
_NO_KEY = Mistake("No answer was found in `target`. Check that extract= suits the references.")

Score = Callable[[str, str], float]


def canonical(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def _as_in_squad(text: str) -> str:
    return " ".join(_ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split())


def _token_f1(pred: str, reference: str) -> float:
    said, meant = Counter(pred.split()), Counter(reference.split())
    words = said.total() + meant.total()
    return 2 * (said & meant).total() / words if words else 1.0


def _best_scores(score: Score, form: Callable[[str], str], rows: Rows) -> Statistics:
    """Scores each sample against its best reference, with both in the given form."""
    pairs, values = pairs_of(rows), np.zeros(len(rows))
    formed = rows.shared(form, lambda: cache(form))
    for row in np.flatnonzero(~pairs.unanswered).tolist():
        # As in SQuAD 2.0, saying nothing is right only where there is no other reference.
        references = [*filter(None, map(formed, pairs.references[row]))] or [""]
        values[row] = max(score(formed(pairs.preds[row]), one) for one in references)
    return {**pairs.flags, "score": values, HAS_NAN: pairs.missing}


def _statistics(score: Score, rows: Rows, context: Context) -> Statistics:
    def by_character(pred: str, reference: str) -> float:
        return score(spaced(pred), spaced(reference))

    form = _as_in_squad if context.options["normalize"] else canonical
    splits = context.options.get("tokenizer") == "unicode"
    scores = _best_scores(by_character if splits else score, form, rows)
    mistakes = mistakes_in(rows, context)
    if np.any(mistakes.get(UNSPLIT, False)):  # only a score that splitting changes is evidence
        mistakes[UNSPLIT] &= _best_scores(by_character, form, rows)["score"] != scores["score"]
    return {**scores, **mistakes}


def _matches(rows: Rows, context: Context) -> Statistics:
    if context.options["extract"] is None:
        return _statistics(operator.eq, rows, context)
    extraction = Extraction(*(context.options[n] for n in ("extract", "pattern", "timeout")))
    pairs = pairs_of(rows)
    found = [extraction.said_and_meant(*pair) for pair in pairs.each()]
    return {
        **pairs.flags,
        **mistakes_in(rows, context),
        "score": np.array([said in meant for said, meant in found], np.float64),
        _NOT_FOUND: np.array([said is None for said, _ in found], bool) & ~pairs.unanswered,
        _NO_KEY: np.array([not meant for _, meant in found], bool) & ~pairs.missing,
        HAS_NAN: pairs.missing,
    }


def _squad_statistics(score: Score, rows: Rows, context: Context) -> Statistics:
    found = _best_scores(score, _as_in_squad, rows)
    return {**found, "score": 100 * found["score"]}


_metric = partial(mean_metric, of="score", tasks=TASKS, reads=READS, higher_is_better=True)
_OPTIONS = {"normalize": Option(bool, False), **AS_LOGGED}
_EXTRACT = Option(
    str,
    choices=("number", "choice", "math", "pattern"),
    replaces="normalize",
    libraries={"math": "math-verify"},
)
_PATTERN = Option(str, only_with=("extract", "pattern"))
_TIMEOUT = Option(str, choices=("wrong",), only_with=("extract", "math"))

METRICS = [
    _metric(
        "exact_match",
        _matches,
        options={**_OPTIONS, "extract": _EXTRACT, "pattern": _PATTERN, "timeout": _TIMEOUT},
        summary="The share that equal a reference",
    ),
    _metric(
        "token_f1",
        partial(_statistics, _token_f1),
        options={**_OPTIONS, **WORDS},
        summary="F1 of shared words",
    ),
    _metric(
        "squad_exact_match",
        partial(_squad_statistics, operator.eq),
        summary="SQuAD's exact match, from 0 to 100",
        group="squad",
    ),
    _metric(
        "squad_f1",
        partial(_squad_statistics, _token_f1),
        summary="SQuAD's F1 of shared words, from 0 to 100",
        group="squad",
    ),
]
