"""Reads a file that a person saved, in whichever Unicode encoding their editor chose."""

from __future__ import annotations

import codecs
from pathlib import Path

from writer.errors import InputError

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it begins with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    """Reads and decodes a file. Raises `InputError`, naming the file and the cause."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        return data.decode(_encoding_of(data))
    except UnicodeDecodeError as error:
        line = 1 + data.count(b"\n", 0, error.start)
        raise InputError(
            f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8."
        ) from None


def _encoding_of(start: bytes) -> str:
    for mark, name in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return name
    if b"\0" in start[:2]:
        return "utf-16-le" if start[0] else "utf-16-be"
    return "utf-8-sig"
