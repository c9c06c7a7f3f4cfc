"""Spots text that is not what the metrics take it for, and differences that normalising hides."""

from __future__ import annotations

import re

import numpy as np

from aggregator.metrics.caveats import Caveat, among
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Statistics
from aggregator.metrics.text.pairs import Pairs, pairs_of
from aggregator.metrics.text.tokenizers import has_unspaced_script
from writer.format.arrays import Array

# Punctuation that is part of what a number or a name means.
MEANINGFUL_MARK = re.compile(
    r"""(?=[-+*/^:.,<>=\#])(?:
        (?<![\w-])-(?=[$.]?\d)      # -8
      | (?<![\w.])\.(?=\d)          # .5
      | (?<=\d)[-+*/^:.](?=\d)      # 2.75, 3/4
      | (?<=\d),(?=\d)(?!\d{3}\b)   # 2,75 but not 2,750
      | (?<=\b[a-zA-Z])(?:\+\+?|\#|-(?!\S))  # C++, A-
      | (?<!\S)[-+*/](?=\ \d)       # 2 + 3
      | [<>]=?(?=\ ?-?\d)           # x < 3
    )""",
    re.VERBOSE,
)
# An unknown-word token is left alone, since it is a model's real output.
_SPECIAL_TOKEN = re.compile(
    r"</?s>|<(?:pad|[bes]os|end_of_turn|extra_id_\d+)>|<\|\w+\|>|\[(?:CLS|SEP|PAD)\]"
    r"|▁\w|Ġ\w+ ?Ġ|\w@@ |\w ##[a-z]"
)
_PRINTED = ("['", '["', "b'", 'b"', "tensor(", "{'")
_PRINTED_IDS = re.compile(r"\[ *\d+(?:,? +\d+){2}")
_LONGEST_WORD = 10

_SPECIAL_TOKENS = Caveat(
    "Special tokens or subword marks, such as </s> or [SEP], were scored as text. Decode with "
    "skip_special_tokens=True."
)
_PRINTED_OBJECTS = Caveat(
    "One side looks like str() of a list, bytes or token ids, and was scored as text. Log the "
    "decoded strings.",
    min_share=0.9,
)
_WORDS_AS_REFERENCES = Caveat(
    "`target` looks like one reference split into words, and each word was taken as a reference. "
    "Join them into one string.",
    min_share=0.5,
)


def caveats_of(rows: Rows) -> Statistics:
    """The caveats that hold for every text metric."""
    return rows.shared(caveats_of, lambda: _caveats(pairs_of(rows)))


def _caveats(pairs: Pairs) -> Statistics:
    tests = {
        _SPECIAL_TOKENS: _has_special_token,
        _PRINTED_OBJECTS: lambda pred, references: _is_printed(pred) != _is_printed(references[0]),
        _WORDS_AS_REFERENCES: _are_words,
    }
    return {
        caveat: np.fromiter(map(test, pairs.preds, pairs.references), bool)
        for caveat, test in tests.items()
    }


def _has_special_token(pred: str, references: list[str]) -> bool:
    text = "\n".join([pred, *references])
    # Looking for single characters is far quicker than the pattern.
    return any(map(text.__contains__, "<[▁Ġ@#")) and bool(_SPECIAL_TOKEN.search(text))


def _is_printed(text: str) -> bool:
    return text.startswith(_PRINTED) or bool(_PRINTED_IDS.match(text))


def _are_words(pred: str, references: list[str]) -> bool:
    if len(references) < 3 or any(" " in one for one in references):
        return False
    # People's short answers to one question repeat each other, and a prediction has one of them.
    return 2 * len({*references}) > len(references) and len({*references} & {*pred.split()}) > 1


def unsplit_references(pairs: Pairs) -> Array:
    """Flags references in a script without spaces, unless they seem to have been split already."""
    judged, unsplit = np.zeros((2, len(pairs.preds)), bool)
    for row, references in enumerate(pairs.references):
        if text := next(filter(has_unspaced_script, references), None):
            lengths = [len(word) for word in text.split() if has_unspaced_script(word)]
            judged[row] = True
            unsplit[row] = max(lengths) > (_LONGEST_WORD if len(lengths) > 2 else 2)
    return among(judged, unsplit)
