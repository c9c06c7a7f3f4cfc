"""ROUGE: the mean F-measure, each against its best reference, counted as rouge-score counts it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain

import numpy as np

from aggregator.metrics.definition import Context, Option
from aggregator.metrics.flags import AS_LOGGED
from aggregator.metrics.metric import Metric
from aggregator.metrics.per_sample import mean_metric
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Statistics
from aggregator.metrics.text import porter
from aggregator.metrics.text.mistakes import mistakes_in
from aggregator.metrics.text.pairs import READS, TASKS, Pairs, pairs_of
from aggregator.metrics.text.tokenizers import TOKENIZERS
from writer.format.arrays import Array

_OPTIONS = {
    "stem": Option(bool, False),
    "tokenizer": Option(str, "unicode", [*TOKENIZERS]),
    **AS_LOGGED,
}


class _Vocabulary(dict[str, int]):
    """Numbers words as they come. Words with one stem get one number."""

    def __init__(self, *, stem: bool) -> None:
        self._stem = stem
        self._numbers: dict[str, int] = {}

    def __missing__(self, word: str) -> int:
        form = porter.stem(word) if self._stem and word.isascii() else word
        self[word] = self._numbers.setdefault(form, len(self._numbers))
        return self[word]


class _Texts:
    """Texts as lists of word numbers, both line by line and whole."""

    def __init__(self, lines: list[list[list[int]]]) -> None:
        self.lines = lines
        self.words = [text[0] if len(text) == 1 else list(chain(*text)) for text in lines]
        self.lengths = np.fromiter(map(len, self.words), np.int64, len(lines))
        self.flat = np.fromiter(chain.from_iterable(self.words), np.int64, self.lengths.sum())
        self.owners = np.repeat(np.arange(len(lines)), self.lengths)


@dataclass(frozen=True)
class _Comparisons:
    """One comparison for each reference, so a prediction with several appears several times."""

    preds: _Texts
    references: _Texts
    vocabulary_size: int

    @cached_property
    def common_subsequences(self) -> Array:
        from rapidfuzz import distance

        lengths = map(distance.LCSseq.similarity, self.preds.words, self.references.words)
        return np.fromiter(lengths, np.int64)


def _compare(pairs: Pairs, tokenizer: str, stem: bool) -> _Comparisons:
    split, vocabulary = TOKENIZERS[tokenizer], _Vocabulary(stem=stem)
    number = vocabulary.__getitem__

    def lines_of(text: str) -> list[list[int]]:
        return [list(map(number, split(line))) for line in text.split("\n")]

    preds = [lines for pred, several in pairs.each() for lines in [lines_of(pred)] * len(several)]
    references = [lines_of(reference) for several in pairs.references for reference in several]
    return _Comparisons(_Texts(preds), _Texts(references), max(1, len(vocabulary)))


def _f_measure(hits: Array, compared: _Comparisons, n: int = 1) -> Array:
    sizes = (np.maximum(t.lengths - (n - 1), 0) for t in (compared.preds, compared.references))
    return np.asarray(2 * hits / np.maximum(sum(sizes), 1))


def _rouge_n(n: int, compared: _Comparisons) -> Array:
    """Each comparison's ROUGE-N.

    All are counted at once, with a key for each comparison and unigram or bigram.
    """
    size, count = compared.vocabulary_size, len(compared.preds.lengths)
    span = size**n
    per_round = 2**62 // span  # so that no key overflows
    hits = np.zeros(count)
    for first in range(0, count, per_round):
        counted = []
        for texts in (compared.preds, compared.references):
            chosen = slice(*np.searchsorted(texts.owners, [first, min(count, first + per_round)]))
            owners, grams = texts.owners[chosen] - first, texts.flat[chosen]
            if n == 2:
                within = owners[1:] == owners[:-1]
                owners, grams = owners[1:][within], (grams[:-1] * size + grams[1:])[within]
            counted.append(np.unique(owners * span + grams, return_counts=True))
        (keys, times), (other_keys, other_times) = counted
        both, here, there = np.intersect1d(keys, other_keys, True, return_indices=True)
        hits += np.bincount(
            first + both // span, np.minimum(times[here], other_times[there]), count
        )
    return _f_measure(hits, compared, n)


def _rouge_l(compared: _Comparisons) -> Array:
    return _f_measure(compared.common_subsequences, compared)


def _rouge_lsum(compared: _Comparisons) -> Array:
    hits = compared.common_subsequences.copy()
    both = zip(compared.preds.lines, compared.references.lines, strict=True)
    for row, (pred, reference) in enumerate(both):
        if len(pred) > 1 or len(reference) > 1:
            found = Counter(word for line in reference for word in _union_of_matches(line, pred))
            hits[row] = (found & Counter(compared.preds.words[row])).total()
    return _f_measure(hits, compared)


def _union_of_matches(reference: list[int], lines: list[list[int]]) -> list[int]:
    """The words of `reference` that are in its longest common subsequence with any of `lines`.

    Which of several equally long subsequences is taken changes the score. rapidfuzz takes another
    than rouge-score does, so this walks rouge-score's path through a bit-parallel table.
    """
    places: dict[int, int] = {}
    for place, word in enumerate(reference):
        places[word] = places.get(word, 0) | 1 << place
    everywhere, union = (1 << len(reference)) - 1, 0
    for line in lines:
        # A bit of `level` is clear where the table's column grows by one.
        level, columns = everywhere, []
        for word in line:
            if matches := places.get(word, 0):
                carried = level & matches
                level = (level + carried | level - carried) & everywhere
            columns.append((matches, matches | ~level))
        remaining = everywhere
        for matches, stops in reversed(columns):
            if not (reachable := stops & remaining):
                break
            stop = 1 << reachable.bit_length() - 1
            union |= matches & stop
            remaining = stop - 1 if matches & stop else 2 * stop - 1
    return [word for place, word in enumerate(reference) if union >> place & 1]


def _statistics(score: Callable[[_Comparisons], Array], rows: Rows, context: Context) -> Statistics:
    pairs, tokenizer, stem = pairs_of(rows), context.options["tokenizer"], context.options["stem"]
    compared = rows.shared((_compare, tokenizer, stem), lambda: _compare(pairs, tokenizer, stem))
    counts = pairs.reference_counts
    best = np.maximum.reduceat(score(compared), np.cumsum(counts) - counts)
    return {"f": best, **pairs.flags, **mistakes_in(rows, context)}


def _metric(name: str, score: Callable[[_Comparisons], Array], of: str, *libraries: str) -> Metric:
    return mean_metric(
        name,
        partial(_statistics, score),
        "f",
        tasks=TASKS,
        reads=READS,
        options=_OPTIONS,
        summary=f"F-measure of {of}",
        libraries=libraries,
        extra="text",
        group="rouge",
        higher_is_better=True,
    )


METRICS = [
    _metric("rouge1", partial(_rouge_n, 1), "shared words"),
    _metric("rouge2", partial(_rouge_n, 2), "shared pairs of words"),
    _metric("rougeL", _rouge_l, "the longest common subsequence", "rapidfuzz"),
    _metric("rougeLsum", _rouge_lsum, "common subsequences, line by line", "rapidfuzz"),
]
