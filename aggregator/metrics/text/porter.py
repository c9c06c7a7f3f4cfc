"""Porter's stemmer with NLTK's amendments, which is the one that rouge-score uses.

Importing NLTK takes longer than scoring a whole test set does. The tests hold this to its output.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

_IRREGULAR = {
    **{word: word for word in ("news", "howe", "proceed", "exceed", "succeed")},
    **{word + s: word for word in ("inning", "outing", "canning") for s in ("", "s")},
    "skies": "sky",
    "dying": "die",
    "lying": "lie",
    "tying": "tie",
}


def _endings(rules: str) -> dict[str, str]:
    return dict(rule.partition(">")[::2] for rule in rules.split())


_DOUBLE_ENDINGS = _endings(
    "ational>ate tional>tion enci>ence anci>ance izer>ize bli>ble alli>al entli>ent eli>e "
    "ousli>ous ization>ize ation>ate ator>ate alism>al iveness>ive fulness>ful ousness>ous "
    "aliti>al iviti>ive biliti>ble fulli>ful"
)
_DERIVED_ENDINGS = _endings("icate>ic ative alize>al iciti>ic ical>ic ful ness")
_LAST_ENDINGS = _endings(
    "al ance ence er ic able ible ant ement ment ent ou ism ate iti ous ive ize"
)
_LONGEST_ENDING = 7


@lru_cache(maxsize=1 << 17)
def stem(word: str) -> str:
    """The stem of a lower-case ASCII word.

    As in rouge-score, one of up to three letters stays as it is.
    """
    if len(word) <= 3:
        return word
    if word in _IRREGULAR:
        return _IRREGULAR[word]
    word = _without_tense(_singular(word))
    if word.endswith("y") and len(word) > 2 and _vowel_pattern(word)[-2] == "c":
        word = word[:-1] + "i"
    if word.endswith("alli") and _measure(word[:-4]):
        word = word[:-2]
    if word.endswith("logi") and _measure(word[:-3]):
        word = word[:-1]
    word = _replace_ending(_replace_ending(word, _DOUBLE_ENDINGS, 1), _DERIVED_ENDINGS, 1)
    word = _replace_ending(word, {"ion": ""} if word[-4:] in ("sion", "tion") else _LAST_ENDINGS, 2)
    if word.endswith("e") and _measure(word[:-1]) > _ends_short(word[:-1]):
        word = word[:-1]
    return word[:-1] if word.endswith("ll") and _measure(word) > 1 else word


def _vowel_pattern(word: str) -> str:
    """The word with `v` for each vowel and `c` for each consonant.

    A `y` after a consonant is a vowel.
    """
    shape = ""
    for letter in word:
        shape += "v" if letter in "aeiou" or (letter == "y" and shape[-1:] == "c") else "c"
    return shape


def _measure(word: str) -> int:
    return _vowel_pattern(word).count("vc")


def _ends_short(word: str) -> bool:
    shape = _vowel_pattern(word)
    return shape == "vc" or (shape.endswith("cvc") and word[-1] not in "wxy")


def _singular(word: str) -> str:
    if word.endswith("sses") or (word.endswith("ies") and len(word) > 4):
        return word[:-2]
    return word if word.endswith("ss") else word.removesuffix("s")


def _without_tense(word: str) -> str:
    if word.endswith("ied"):
        return word[:-1] if len(word) == 4 else word[:-2]
    if word.endswith("eed"):
        return word[:-1] if _measure(word[:-3]) else word
    base = word[:-2] if word.endswith("ed") else word.removesuffix("ing")
    if base == word or "v" not in (shape := _vowel_pattern(base)):
        return word
    if base[-2:] == base[-1] * 2 and shape[-1] == "c":
        return base if base[-1] in "lsz" else base[:-1]
    lost_its_e = base.endswith(("at", "bl", "iz")) or (_measure(base) == 1 and _ends_short(base))
    return base + "e" if lost_its_e else base


def _replace_ending(word: str, endings: Mapping[str, str], least_measure: int) -> str:
    """Replaces a word's ending, if enough of the word comes before it.

    Only the longest ending that fits is tried.
    """
    for cut in range(max(0, len(word) - _LONGEST_ENDING), len(word) - 1):
        if word[cut:] in endings:
            base = word[:cut]
            return base + endings[word[cut:]] if _measure(base) >= least_measure else word
    return word
