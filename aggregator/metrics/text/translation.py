"""BLEU and chrF: sacreBLEU counts each segment, and scores the sum of the counts."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from aggregator.metrics.definition import Context, Option, Outcome
from aggregator.metrics.metric import Metric
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples, Statistics
from aggregator.metrics.text.mistakes import unsplit, unsplit_references
from aggregator.metrics.text.pairs import READS, TASKS, pairs_of

# sacreBLEU's other tokenizers download a model. With None, it takes 13a.
_TOKENIZERS = ("13a", "intl", "none", "char", "zh", "ja-mecab", "ko-mecab")
_BLEU_OPTIONS = {
    "tokenize": Option(str, choices=_TOKENIZERS),
    "lowercase": Option(bool, False),
    "max_ngram_order": Option(int, 4, minimum=1, maximum=20),
    "smooth_method": Option(str, "exp", ("exp", "floor", "add-k", "none"), reduce_only=True),
    "smooth_value": Option(float, minimum=0, reduce_only=True),
    "effective_order": Option(bool, False, reduce_only=True),
}
_CHRF_OPTIONS = {
    "char_order": Option(int, 6, minimum=1, maximum=20),
    "word_order": Option(int, 0, minimum=0, maximum=20),
    "beta": Option(int, 2, minimum=0),
    "lowercase": Option(bool, False),
    "whitespace": Option(bool, False),
    "eps_smoothing": Option(bool, False),
}
_UNSPLIT = unsplit(
    "Ask for bleu(tokenize=zh) for Chinese, or bleu(tokenize=char). bleu(tokenize=13a) splits at "
    "spaces and punctuation."
)


def _scorer(name: str, context: Context) -> Any:
    import sacrebleu

    return getattr(sacrebleu, name)(**context.options)


def _segment_counts(name: str, rows: Rows, context: Context) -> Statistics:
    # sacreBLEU's own significance tests use these private methods. No public one gives the counts.
    pairs, count = pairs_of(rows), _scorer(name, context)._extract_corpus_statistics
    # One segment a call, or it would hold every reference's n-grams at once.
    counts = [count([pred], [[one] for one in references])[0] for pred, references in pairs.each()]
    statistics = {
        "counts": np.array(counts, np.int32),
        "references": pairs.reference_counts,
        **pairs.flags,
    }
    if name == "BLEU" and context.options["tokenize"] is None:
        statistics[_UNSPLIT] = unsplit_references(rows)
    return statistics


def _corpus_score(name: str, samples: Samples, context: Context) -> Outcome:
    scorer, references = _scorer(name, context), samples["references"]
    score = scorer._compute_score_from_stats(samples["counts"].sum(0, np.int64).tolist()).score
    scorer.num_refs = int(references[0]) if (references == references[0]).all() else -1
    return Outcome(score, signature=str(scorer.get_signature()))


METRICS = [
    Metric(
        name.lower(),
        partial(_segment_counts, name),
        partial(_corpus_score, name),
        TASKS,
        READS,
        options=options,
        weighted=False,
        summary=summary,
        libraries=("sacrebleu",),
        extra="text",
        higher_is_better=True,
    )
    for name, options, summary in (
        ("BLEU", _BLEU_OPTIONS, "Corpus BLEU, from 0 to 100"),
        ("CHRF", _CHRF_OPTIONS, "F-score of character n-grams, from 0 to 100"),
    )
]
