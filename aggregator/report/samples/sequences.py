"""Marks where a predicted sequence differs from its target: in words, tags or tokens."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from difflib import SequenceMatcher
from fractions import Fraction
from itertools import groupby
from typing import Any

import numpy as np

from aggregator.metrics.classification.class_counts import predicted_labels
from aggregator.metrics.definition import Undefined
from aggregator.metrics.text.extraction import Extraction
from aggregator.metrics.text.pairs import pairs_of
from aggregator.metrics.text.tokenizers import TOKENIZERS, has_unspaced_script
from aggregator.report.samples.sample import (
    FALSE,
    MISSED,
    NAN_REASON,
    NO_ANSWER_REASON,
    Sample,
    View,
    abridge,
    clipped,
    left_out,
    require_numbers,
)
from writer.format.columns import IGNORED_LABEL

_RULE = (
    "Words that differ when the texts are aligned in order are marked. Differences of case or "
    "punctuation, which some metrics pass over, are only underlined."
)
_EXTRACT_RULE = "Only the extracted answers are compared, so no words are marked."
_SLIGHT = "slight"
_MOST_REFERENCES = 4
_LONGEST_WORD = 40
# Aligning takes quadratic time, so it covers this many words from the first difference.
_MOST_ALIGNED = 1500
_WORDS_IN_CARD, _WORDS_ENLARGED = 120, 10_000
_BLANKS = re.compile(r"(\s{8})\s+")

_TAGS_RULE = "Where they differ, the target stands above the prediction."


class _Kinds(dict[int, str]):
    """A table for `str.translate`: a space, a letter, a mark, or a character that stands alone."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category = unicodedata.category(character)[0]
        is_letter = category in "LN" and not has_unspaced_script(character)
        kind = "m" if category == "M" else "l" if is_letter else "a"
        self[code] = " " if character.isspace() else kind
        return self[code]


_KINDS = _Kinds()
_WORD = re.compile(rf" *(?:l[lm]{{0,{_LONGEST_WORD}}}|[am]m{{0,8}}) *")


@dataclass
class _Words:
    """A text's words, each with the spaces after it, and which of them the reader must see."""

    words: list[str]
    marks: list[str | None]
    matters: list[bool]

    @staticmethod
    def of(text: str) -> _Words:
        text = _BLANKS.sub(r"\1", text)
        words = [text[slice(*one.span())] for one in _WORD.finditer(text.translate(_KINDS))]
        return _Words(words, [None] * len(words), [False] * len(words))

    def mark(self, start: int, end: int, mark: str) -> None:
        for at in range(start, end):
            self.marks[at] = _SLIGHT if self._is_punctuation(at) else mark
        # Where the other side has words and this one none, the place is shown.
        for at in range(start, end) or range(max(start - 1, 0), min(start + 1, len(self.words))):
            self.matters[at] = True

    def _is_punctuation(self, at: int) -> bool:
        """A symbol, such as + or an emoji, is not, and nor is a number's minus sign."""
        word, before = self.words[at], self.words[at - 1][-1] if at else ""
        after = "".join(self.words[at + 1 : at + 2])[:1]
        if word.lstrip() == "-" and after.isdigit() and not before.isalnum():
            return False
        return not any(unicodedata.category(one)[0] in "LNS" for one in word)

    def line(self, name: str) -> dict[str, Any]:
        """Gives the parts for a card, and for its enlargement if that has more."""
        short, whole = self._parts(_WORDS_IN_CARD), self._parts(_WORDS_ENLARGED)
        return {"name": name, "parts": short, "whole": None if whole == short else whole}

    def _parts(self, most: int) -> list[tuple[str, str | None]]:
        """Joins the words into runs of one mark."""
        marked = np.array([bool(one) for one in self.marks])
        pieces = [
            (f"{left_out(marked[at])} ", "gap")
            if isinstance(at, slice)
            else (self.words[at], self.marks[at])
            for at in abridge(np.array(self.matters), whole=most, around=5, most=most)
        ]
        runs = groupby(pieces, lambda piece: piece[1])
        return [("".join(text for text, _ in run), mark) for mark, run in runs]


def text_view(sample: Sample) -> View:
    pairs = pairs_of(sample.rows)
    if pairs.unanswered[0]:
        raise Undefined(NO_ANSWER_REASON)
    if pairs.incomplete[0]:
        raise Undefined(NAN_REASON if pairs.missing[0] else "It has no reference.")
    pred, references = pairs.preds[0], pairs.references[0]
    if kind := sample.context.options.get("extract"):
        extraction = Extraction(kind, sample.context.options["pattern"])
        return _answers_view(extraction, pred, references)
    order = sorted(range(len(references)), key=lambda at: -_overlap(pred, references[at]))
    lines: list[dict[str, Any]] = []
    notes = []
    for at in order[:_MOST_REFERENCES]:
        said, meant = _Words.of(pred), _Words.of(references[at])
        if not _align(said, meant):
            notes.append(f"Only {_MOST_ALIGNED:,} words from the first difference were compared.")
        if not lines:
            lines.append(said.line("prediction"))
            if pred != references[at] and not any(said.marks + meant.marks):
                notes.append("They differ only in spaces.")
        name = f"target {at + 1}" if len(references) > 1 else "target"
        lines.append(meant.line(name))
    if len(references) > 1:
        notes.append(f"The prediction is marked against the closest of {len(references)} targets.")
    return {"kind": "words", "rule": _RULE, "note": " ".join(dict.fromkeys(notes)), "lines": lines}


def _answers_view(extraction: Extraction, pred: str, references: list[str]) -> View:
    """Shows the end of each text, where answers stand, and the answers that were found."""
    lines, note = [], ""
    targets = [("target", one) for one in references[:_MOST_REFERENCES]]
    for name, text in [("prediction", pred), *targets]:
        words = _Words.of(text)
        words.matters[-_WORDS_IN_CARD:] = [True] * min(len(words.words), _WORDS_IN_CARD)
        lines.append(words.line(name))
    if extraction.kind != "math":  # which is slow, and gives no text
        said, meant = extraction.said_and_meant(pred, references)
        wanted = " or ".join(map(_answer_text, meant or [None]))
        note = f"Its answer is {_answer_text(said)}, and the target's is {wanted}."
    if len(references) > _MOST_REFERENCES:
        note += f" It has {len(references)} targets."
    return {"kind": "words", "rule": _EXTRACT_RULE, "note": note, "lines": lines}


def _answer_text(answer: Hashable) -> str:
    if isinstance(answer, Fraction):
        return clipped(str(Decimal(answer.numerator) / answer.denominator))
    return "not found" if answer is None else clipped(repr(answer))


def _overlap(pred: str, reference: str) -> float:
    said, meant = (Counter(TOKENIZERS["unicode"](text)) for text in (pred, reference))
    return (said & meant).total() / (said.total() + meant.total() or 1) + (pred == reference)


def _shared_start(first: list[str], second: list[str]) -> int:
    most = min(len(first), len(second))
    return next((at for at in range(most) if first[at] != second[at]), most)


def _align(said: _Words, meant: _Words) -> bool:
    """Marks both sides, and tells whether it reached their ends."""
    ours, theirs = (
        [unicodedata.normalize("NFKC", word).strip().casefold() for word in side.words]
        for side in (said, meant)
    )
    start = _shared_start(ours, theirs)
    tail = _shared_start(ours[start:][::-1], theirs[start:][::-1])
    middles = [keys[start : len(keys) - tail] for keys in (ours, theirs)]
    first, second = (middle[:_MOST_ALIGNED] for middle in middles)
    steps = SequenceMatcher(None, first, second, autojunk=False).get_opcodes()
    is_whole = max(map(len, middles)) <= _MOST_ALIGNED
    if not is_whole and len(steps) > 1 and steps[-1][0] != "equal":
        steps.pop()  # its words may have their match past the cut
    equal = [(at, at) for at in range(start)]
    equal += [(len(ours) - back, len(theirs) - back) for back in range(1, tail + 1)]
    for step, *bounds in steps:
        a, a_end, b, b_end = (start + int(one) for one in bounds)
        if step == "equal":
            equal += zip(range(a, a_end), range(b, b_end), strict=True)
        else:
            said.mark(a, a_end, FALSE)
            meant.mark(b, b_end, MISSED)
    # Slight differences may be many, and must not use up the room of the others.
    are_only = not any(said.matters + meant.matters)
    for a, b in equal:
        if said.words[a].strip() != meant.words[b].strip():
            said.marks[a] = meant.marks[b] = _SLIGHT
            said.matters[a] |= are_only
            meant.matters[b] |= are_only
    return is_whole


def tagging_view(sample: Sample) -> View:
    target, pred = (sample.rows.values(name)[0] for name in ("target", "pred"))
    if pred is None:
        raise Undefined(NO_ANSWER_REASON)
    if target is None or None in target + pred:
        raise Undefined(NAN_REASON)
    return _tags_view(sample, target, pred, range(len(target)), len(target))


def tokens_view(sample: Sample) -> View:
    labels = predicted_labels(sample.rows, sample.context)
    require_numbers(labels)
    target, pred = (labels[name][0].as_py() for name in ("target", "pred"))
    logged = sample.rows.flat("target")[0]
    places = np.flatnonzero(logged != IGNORED_LABEL).tolist()
    return _tags_view(sample, target, pred, places, len(logged))


def _tags_view(
    sample: Sample, target: list[Any], pred: list[Any], places: Sequence[int], length: int
) -> View:
    """`places` are those of the scored items, among the `length` that were logged."""
    wrong = np.array([one != other for one, other in zip(target, pred, strict=True)], bool)
    column = next((name for name, words in sample.words.items() if len(words) == length), None)
    if column:
        sample.used.add(column)

    def name_of(tag: str | int) -> str:
        return clipped(tag if isinstance(tag, str) else sample.context.class_name(tag))

    items = [
        {"gap": left_out(wrong[at], "differ")}
        if isinstance(at, slice)
        else {
            "at": places[at],
            "word": clipped(sample.words[column][places[at]]) if column else None,
            "target": name_of(target[at]),
            "pred": name_of(pred[at]) if wrong[at] else None,
        }
        for at in abridge(wrong, whole=40, around=2, most=100)
    ]
    ignored = f" {length - len(places):,} more are ignored." if len(places) < length else ""
    note = f"{np.count_nonzero(wrong):,} of {len(wrong):,} differ.{ignored}"
    return {"kind": "tags", "rule": _TAGS_RULE, "note": note, "items": items}
