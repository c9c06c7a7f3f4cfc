"""Instance masks in COCO's run-length form, which is how a shard stores them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from writer.format import arrays
from writer.format.arrays import Array
from writer.format.rows.pieces import OVERHEAD_BYTES, Lists, Piece, Unsupported

_BITS_A_CHARACTER, _CONTINUES, _NEGATIVE, _FIRST_CHARACTER = 5, 0x20, 0x10, ord("0")

# Height, width and compressed run lengths, which are None for a mask that held NaN.
Encoded: TypeAlias = tuple[int, int, str | None]


class Masks(Piece):
    """Masks one after another, which are not encoded until `to_arrow` calls `encode`."""

    def __init__(self, encode: Callable[[], list[Encoded]], count: int, nbytes: int) -> None:
        self.encode, self.rows, self.nbytes = encode, count, nbytes + OVERHEAD_BYTES
        self.type = {"struct": {"size": {"list": "int"}, "counts": "string"}}

    def to_arrow(self) -> pa.Array:
        masks = self.encode()
        sizes = np.array([mask[:2] for mask in masks], np.int64).reshape(-1, 2)
        counts = arrays.from_text([mask[2] for mask in masks])
        return pa.StructArray.from_arrays([arrays.from_numpy(sizes), counts], ["size", "counts"])


def as_one_row(parts: Sequence[Masks]) -> Piece:
    """One sample's masks, from one part or several."""
    masks = Masks(partial(_encode_all, parts), sum(map(len, parts)), sum(p.nbytes for p in parts))
    return Lists(masks, np.array([len(masks)]))


def _encode_all(parts: Sequence[Masks]) -> list[Encoded]:
    return [mask for part in parts for mask in part.encode()]


def holds_runs(value: Any) -> bool:
    return isinstance(value, Mapping) and {"size", "counts"} <= {*value}


def copy_runs(mask: Mapping[str, Any]) -> Masks:
    try:
        height, width = map(int, mask["size"])
        counts = mask["counts"]
        if isinstance(counts, str | bytes):
            text = (counts.encode() if isinstance(counts, str) else counts).decode("ascii")
            return Masks(lambda: [(height, width, text)], 1, len(text))
        runs = np.array(counts, np.int64)
        if runs.ndim != 1 or (runs < 0).any() or runs.sum() != height * width:
            raise ValueError(f"its counts do not add up to {height} x {width} pixels")
    except (TypeError, ValueError, OverflowError) as error:
        raise Unsupported(
            f"a mask that is not valid COCO RLE ({error}). Give size as [height, width], and "
            "counts as a string or a list of run lengths"
        ) from None
    return Masks(lambda: [(height, width, compress(runs))], 1, runs.nbytes)


def count_runs(mask: Array) -> Array:
    """Counts a mask's runs, down each column in turn and background first.

    Sorting the edges spares a slow transpose.
    """
    if not mask.size:
        return np.zeros(1, np.int64)
    mask, (height, width) = mask.astype(bool, copy=False), mask.shape
    rows, columns = np.divmod(np.flatnonzero(mask[1:] != mask[:-1]), width)
    before_top = np.concatenate([[False], mask[-1, :-1]])
    edges = np.concatenate(
        [columns * height + rows + 1, np.flatnonzero(mask[0] != before_top) * height]
    )
    return np.diff(np.sort(edges), prepend=0, append=mask.size)


def compress(runs: Array) -> str:
    """Writes run lengths as COCO's text.

    Each is the run less the one two before it, as signed groups of five bits.
    """
    numbers = runs.copy()
    numbers[3:] -= runs[1:-2]
    bits = np.frexp(np.where(numbers < 0, ~numbers, numbers))[1] + 1
    last = (bits[:, None] - 1) // _BITS_A_CHARACTER
    place = np.arange(last.max(initial=0) + 1)
    groups = (numbers[:, None] >> (_BITS_A_CHARACTER * place)) & (_CONTINUES - 1)
    characters = groups + _CONTINUES * (place < last) + _FIRST_CHARACTER
    return str(characters[place <= last].astype(np.uint8).tobytes(), "ascii")


def decode_mask(size: list[int], counts: str) -> Array:
    """Expands COCO's text to pixels, which undoes `compress` and `count_runs`."""
    runs: list[int] = []
    number = shift = 0
    for character in counts.encode():
        group = character - _FIRST_CHARACTER
        number |= (group & (_CONTINUES - 1)) << shift
        shift += _BITS_A_CHARACTER
        if not group & _CONTINUES:
            number -= 1 << shift if group & _NEGATIVE else 0
            runs.append(number + (runs[-2] if len(runs) > 2 else 0))
            number = shift = 0
    height, width = size
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T
