"""ROUGE's tokenizers: rouge-score's own, which keeps only a-z and 0-9, and one for any script."""

from __future__ import annotations

import re
import string
import unicodedata
from collections.abc import Callable

# How Unicode's names for the characters of scripts without spaces between words begin.
_UNSPACED = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
_KEPT = (string.ascii_lowercase + string.digits).encode()
_ONLY_KEPT = bytes(byte if byte in _KEPT else ord(" ") for byte in range(256))
_ASCII_LETTER = re.compile("[a-z]")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")

NO_LETTERS, SOME_LETTERS, ALL_LETTERS = range(3)


def _ascii_words(text: str) -> list[str]:
    return text.lower().encode().translate(_ONLY_KEPT).decode().split()


class _Spacing(dict[int, str]):
    """A table for `str.translate` that leaves words with spaces between them."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        name = unicodedata.name(character, "")
        if name.startswith("VARIATION SELECTOR"):  # a mark by category, but it only picks a glyph
            self[code] = ""
        elif unicodedata.category(character)[0] not in "LMN":
            self[code] = " "
        else:
            self[code] = f" {character} " if name.startswith(_UNSPACED) else character
        return self[code]


_SPACING = _Spacing()


def _unicode_words(text: str) -> list[str]:
    return unicodedata.normalize("NFKC", text).casefold().translate(_SPACING).split()


TOKENIZERS: dict[str, Callable[[str], list[str]]] = {
    "default": _ascii_words,
    "unicode": _unicode_words,
}


def discarded_by_default(text: str) -> int:
    """How many of the text's letters the default tokenizer loses. Other scripts' digits count."""
    if text.isascii():
        return NO_LETTERS
    text = text.lower()
    if not any(one[0].isalpha() or one[0].isdecimal() for one in _NOT_ASCII.finditer(text)):
        return NO_LETTERS
    return SOME_LETTERS if _ASCII_LETTER.search(text) else ALL_LETTERS


def has_unspaced_script(text: str) -> bool:
    return not text.isascii() and any(len(_SPACING[ord(one)]) > 1 for one in set(text))
