"""Word and character error rates over the corpus, equal to jiwer's with its default transforms."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from aggregator.metrics.caveats import Caveat, among
from aggregator.metrics.definition import Context, Metric, Outcome, Undefined
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import HAS_NAN, Samples, Statistics
from aggregator.metrics.text.other_forms import caveats_of, unsplit_references
from aggregator.metrics.text.pairs import READS, TASKS, name_ids, pairs_of

# To jiwer, a lone tab or line break does not part two words.
_BETWEEN_WORDS = re.compile(r"\s\s+| ")
_UNSPLIT = Caveat(
    "The references have a script without spaces, so a whole phrase counted as one word. Ask for "
    "cer, or put spaces between the words.",
    min_share=0.5,
)
_OTHER_CASE = Caveat(
    "One side is all in upper or lower case and the other is not. As in jiwer, case and "
    "punctuation count as errors, so normalise both sides before logging.",
    min_share=0.9,
)


def _words(pred: str, reference: str) -> list[Sequence[object]]:
    """Splits both texts into words, and numbers them.

    rapidfuzz would compare words only by their hashes.
    """
    numbers: dict[str, int] = {}
    texts = (_BETWEEN_WORDS.split(text.strip()) for text in (pred, reference))
    return [[numbers.setdefault(word, len(numbers)) for word in text if word] for text in texts]


def _characters(pred: str, reference: str) -> list[Sequence[object]]:
    return [pred.strip(), reference.strip()]


def _case_of(text: str) -> str:
    if text.islower() or text.isupper():
        return "lower" if text.islower() else "upper"
    return "none" if text == text.lower() else "mixed"


def _edits(
    split: Callable[[str, str], list[Sequence[object]]], rows: Rows, context: Context
) -> Statistics:
    from rapidfuzz import distance

    pairs, edits, lengths = pairs_of(rows), [], []
    for pred, references in pairs.each():
        said, meant = split(pred, references[0])
        edits.append(distance.Levenshtein.distance(said, meant))
        lengths.append(len(meant))
    cases = np.array([(_case_of(pred), _case_of(several[0])) for pred, several in pairs.each()])
    return {
        **caveats_of(rows),
        **({_UNSPLIT: unsplit_references(pairs)} if split is _words else {}),
        _OTHER_CASE: among((cases != "none").all(axis=1), cases[:, 0] != cases[:, 1]),
        "edits": np.array(edits, np.int64),
        "length": np.array(lengths, np.int64),
        "several": pairs.reference_counts > 1,
        HAS_NAN: pairs.incomplete,
    }


def _rate(samples: Samples, context: Context) -> Outcome:
    if samples["several"].any():
        ids = name_ids(samples, samples["several"])
        raise Undefined(f"It needs one reference a sample, but there are several at {ids}.")
    if not samples.total("length"):
        note = "Every reference is empty, so this is the number of insertions, as in jiwer."
        return Outcome(samples.total("edits"), note=note)
    return Outcome(samples.mean("edits", per="length"))


METRICS = [
    Metric(
        name,
        partial(_edits, split),
        _rate,
        TASKS,
        READS,
        summary=f"{unit} error rate over the corpus",
        libraries=("rapidfuzz",),
        extra="text",
        higher_is_better=False,
    )
    for name, split, unit in (("wer", _words, "Word"), ("cer", _characters, "Character"))
]
