"""Reads a file that a person saved, in whichever Unicode encoding their editor chose."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from writer.errors import InputError

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it begins with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bz2"}


def read_text(path: Path) -> str:
    """Reads and decodes a file. Raises `InputError`, naming the file and the cause."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        return data.decode(_encoding_of(data))
    except UnicodeDecodeError as error:
        raise _not_unicode(path, 1 + data.count(b"\n", 0, error.start)) from None


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[TextIO]:
    """Opens a file of any size, which may be compressed. Reading it raises `InputError`."""
    try:
        with _open_bytes(path) as data:
            encoding = _encoding_of(data.peek(4))
            with io.TextIOWrapper(data, encoding, newline=newline) as text:
                yield text
    except UnicodeDecodeError:
        raise _not_unicode(path, _first_bad_line(path, encoding)) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None


def _open_bytes(path: Path) -> io.BufferedReader:
    with path.open("rb") as file:
        start = file.read(4)
    codec = next((name for mark, name in _COMPRESSIONS.items() if start.startswith(mark)), None)
    return io.BufferedReader(pa.input_stream(path, compression=codec))


def _encoding_of(start: bytes) -> str:
    for mark, name in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return name
    if b"\0" in start[:2]:
        return "utf-16-le" if start[0] else "utf-16-be"
    return "utf-8-sig"


def _first_bad_line(path: Path, encoding: str) -> int:
    """Reads the file again, since a stream decodes far ahead of the line that it gives."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with _open_bytes(path) as data:
        try:
            for part in data:
                line += decoder.decode(part).count("\n")
        except UnicodeDecodeError:
            pass
    return line


def _not_unicode(path: Path, line: int) -> InputError:
    return InputError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.")
