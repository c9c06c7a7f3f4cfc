"""Finds text that a metric would misread."""

from __future__ import annotations

import re

import numpy as np

from aggregator.metrics.definition import Context, Option
from aggregator.metrics.flags import OR_AS_LOGGED, Mistake, among, is_meant
from aggregator.metrics.rows import Rows
from aggregator.metrics.text.pairs import pairs_of
from aggregator.metrics.text.tokenizers import has_unspaced_script
from writer.format.arrays import Array

WORDS = {"tokenizer": Option(str, choices=("unicode", "spaces"))}

# An unknown-word token is left alone, since it is a model's real output.
_SPECIAL_TOKEN = re.compile(r"</?s>|<(?:pad|[bes]os|end_of_turn)>|<\|\w+\|>|\[(?:CLS|SEP|PAD)\]")
_LONGEST_WORD = 10

_UNDECODED = Mistake(
    "`pred` has special tokens, such as </s> or [SEP], and `target` has none. Decode with "
    f"skip_special_tokens=True. {OR_AS_LOGGED}",
    min_share=0.5,
)


def unsplit(fix: str) -> Mistake:
    """The mistake of splitting at spaces. Its share is low, since a test set may mix languages."""
    problem = "The references are in a script without spaces, so a phrase would count as one word."
    return Mistake(f"{problem} {fix}", min_share=0.05)


UNSPLIT = unsplit(
    "Add the option tokenizer=unicode to split it by character, or tokenizer=spaces if it is "
    "split already."
)


def mistakes_in(rows: Rows, context: Context) -> dict[str, Array]:
    """Flags the mistakes that a metric's options do not rule out."""
    found: dict[str, Array] = {}
    if not is_meant(context):
        found[_UNDECODED] = rows.shared(_undecoded, lambda: _undecoded(rows))
    if context.options.get("tokenizer", "spaces") is None:
        found[UNSPLIT] = unsplit_references(rows)
    return found


def _undecoded(rows: Rows) -> Array:
    pairs, search = pairs_of(rows), _SPECIAL_TOKEN.search
    flags = [bool(search(pred)) and not any(map(search, texts)) for pred, texts in pairs.each()]
    return among(~pairs.unanswered, np.array(flags, bool))


def unsplit_references(rows: Rows) -> Array:
    return np.array([all(map(_is_unsplit, texts)) for texts in pairs_of(rows).references], bool)


def _is_unsplit(text: str) -> bool:
    """Whether most of a text is in a script without spaces, and nobody has split it into words."""
    if not has_unspaced_script(text):
        return False
    words = text.split()
    lengths = [count for word in words if (count := sum(map(has_unspaced_script, word)))]
    is_most = 2 * sum(lengths) > sum(map(len, words))
    return is_most and max(lengths) > (_LONGEST_WORD if len(lengths) > 1 else 2)
