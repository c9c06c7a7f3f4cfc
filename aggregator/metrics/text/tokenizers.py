"""ROUGE's tokenizers: one for any script, and rouge-score's own, which keeps only a-z and 0-9."""

from __future__ import annotations

import string
import unicodedata
from collections.abc import Callable

# How Unicode's names for the characters of scripts without spaces between words begin.
_UNSPACED = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
_KEPT = (string.ascii_lowercase + string.digits).encode()
_ONLY_KEPT = bytes(byte if byte in _KEPT else ord(" ") for byte in range(256))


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
    if text.isascii():  # the same words, sooner
        return _ascii_words(text)
    return unicodedata.normalize("NFKC", text).casefold().translate(_SPACING).split()


TOKENIZERS: dict[str, Callable[[str], list[str]]] = {
    "unicode": _unicode_words,
    "ascii": _ascii_words,
    "default": _ascii_words,  # its name in rouge-score, and in stored recipes
}


def spaced(text: str) -> str:
    """Makes a word of each character of a script without spaces, and changes nothing else."""
    return "".join(f" {one} " if has_unspaced_script(one) else one for one in text)


def has_unspaced_script(text: str) -> bool:
    return not text.isascii() and any(len(_SPACING[ord(one)]) > 1 for one in set(text))
