"""Word and character error rates over the corpus, equal to jiwer's with its default transforms."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from aggregator.metrics.definition import Context, SampleValues, Undefined
from aggregator.metrics.flags import AS_LOGGED, Mistake
from aggregator.metrics.metric import Metric
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples, Statistics
from aggregator.metrics.text.mistakes import WORDS, mistakes_in
from aggregator.metrics.text.pairs import READS, TASKS, pairs_of
from aggregator.metrics.text.tokenizers import spaced

# To jiwer, a lone tab or line break does not part two words.
_BETWEEN_WORDS = re.compile(r"\s\s+| ")
_SEVERAL = Mistake("It needs one reference a sample, but there are several.")


def _words(pred: str, reference: str) -> list[Sequence[object]]:
    """Splits both texts into words, and numbers them.

    rapidfuzz would compare words only by their hashes.
    """
    numbers: dict[str, int] = {}
    texts = (_BETWEEN_WORDS.split(text.strip()) for text in (pred, reference))
    return [[numbers.setdefault(word, len(numbers)) for word in text if word] for text in texts]


def _characters(pred: str, reference: str) -> list[Sequence[object]]:
    return [pred.strip(), reference.strip()]


def _edits(
    split: Callable[[str, str], list[Sequence[object]]], rows: Rows, context: Context
) -> Statistics:
    from rapidfuzz import distance

    pairs, edits, lengths = pairs_of(rows), [], []
    prepare = spaced if context.options.get("tokenizer") == "unicode" else str
    for pred, references in pairs.each():
        said, meant = split(prepare(pred), prepare(references[0]))
        edits.append(distance.Levenshtein.distance(said, meant))
        lengths.append(len(meant))
    return {
        "edits": np.array(edits, np.int64),
        "length": np.array(lengths, np.int64),
        _SEVERAL: pairs.reference_counts > 1,
        **pairs.flags,
        **mistakes_in(rows, context),
    }


def _rate(samples: Samples, context: Context) -> float:
    if not (length := samples.total("length")):
        raise Undefined("Every reference is empty.")
    return samples.total("edits") / length


def _own_rates(samples: Samples, context: Context) -> SampleValues:
    """An empty reference has as its rate the number of insertions, as in jiwer."""
    return SampleValues(samples["edits"] / np.maximum(samples["length"], 1))


METRICS = [
    Metric(
        name,
        partial(_edits, split),
        _rate,
        TASKS,
        READS,
        options={**options, **AS_LOGGED},
        summary=f"{unit} error rate over the corpus",
        libraries=("rapidfuzz",),
        extra="text",
        higher_is_better=False,
        per_sample=_own_rates,
    )
    for name, split, unit, options in (
        ("wer", _words, "Word", WORDS),
        ("cer", _characters, "Character", {}),
    )
]
