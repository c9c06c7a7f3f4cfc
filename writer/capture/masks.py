"""Copies a sample's instance masks. The background thread stores them in COCO's run-length form."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from writer.capture.buffers import Dense, Lists, Piece
from writer.capture.tensors import Unsupported, copy_array, copy_tensor, is_tensor
from writer.format import arrays
from writer.format.arrays import Array
from writer.format.column_types import ColumnType

__all__ = ["capture_masks"]

_THRESHOLD = 0.5
_OVERHEAD_BYTES = 400
_BITS_A_CHARACTER, _CONTINUES, _FIRST_CHARACTER = 5, 0x20, ord("0")

# Height, width and compressed run lengths, which are None for a mask that held NaN.
_Encoded: TypeAlias = tuple[int, int, str | None]


class _Masks:
    """Masks one after another, which are not encoded until `to_arrow` calls `encode`."""

    def __init__(self, encode: Callable[[], list[_Encoded]], count: int, nbytes: int) -> None:
        self.encode, self._count = encode, count
        self.type: ColumnType = {"struct": {"size": {"list": "int"}, "counts": "string"}}
        self.nbytes = nbytes + _OVERHEAD_BYTES

    def __len__(self) -> int:
        return self._count

    def to_arrow(self) -> pa.Array:
        masks = self.encode()
        sizes = np.array([mask[:2] for mask in masks], np.int64).reshape(-1, 2)
        counts = _strings([mask[2] for mask in masks])
        return pa.StructArray.from_arrays([arrays.from_numpy(sizes), counts], ["size", "counts"])

    def widths(self) -> set[int]:
        return set()


def capture_masks(value: Any) -> Piece | None:
    """One sample's masks as one row, or None if `value` has no form that masks take."""
    if getattr(value, "ndim", None) == 4 and value.shape[1] == 1:
        value = value[:, 0]
    if _is_array(value, ndim=3):
        masks = _copy_pixels(value)
    elif isinstance(value, list | tuple) and value and all(map(_is_one_mask, value)):
        parts = [_copy_one(one) for one in value]
        masks = _Masks(partial(_encode_all, parts), len(parts), sum(p.nbytes for p in parts))
    else:
        return None
    return Lists(masks, np.array([len(masks)]))


def _is_array(value: Any, ndim: int) -> bool:
    numeric = is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")
    return numeric and value.ndim == ndim


def _is_one_mask(value: Any) -> bool:
    return _is_array(value, 2) or (isinstance(value, Mapping) and {"size", "counts"} <= {*value})


def _copy_one(mask: Any) -> _Masks:
    return _copy_runs(mask) if isinstance(mask, Mapping) else _copy_pixels(mask[None])


def _copy_pixels(masks: Any) -> _Masks:
    """Copies masks that are given as pixels.

    On a device it only queues work, and one byte a pixel crosses to the host.
    """
    on_torch = is_tensor(masks)
    copy = copy_tensor if on_torch else copy_array
    has_nan = like_logits = None
    if masks.is_floating_point() if on_torch else masks.dtype.kind == "f":
        masks = masks.detach() if on_torch else masks
        with np.errstate(all="ignore"):
            total = masks.sum((1, 2))  # the threshold alone would turn NaN into background
        like_logits = copy((masks[:, ::16, ::16] < -1).sum((1, 2)))  # a few pixels tell
        has_nan, masks = copy(total != total), masks > _THRESHOLD
    elif masks.dtype.itemsize > 1:
        masks = masks != 0
    pixels = copy(masks)
    return _Masks(partial(_encode_pixels, pixels, has_nan, like_logits), len(pixels), pixels.nbytes)


def _copy_runs(mask: Mapping[str, Any]) -> _Masks:
    try:
        height, width = map(int, mask["size"])
        counts = mask["counts"]
        if isinstance(counts, str | bytes):
            text = (counts.encode() if isinstance(counts, str) else counts).decode("ascii")
            return _Masks(lambda: [(height, width, text)], 1, len(text))
        runs = np.array(counts, np.int64)
        if runs.ndim != 1 or (runs < 0).any() or runs.sum() != height * width:
            raise ValueError(f"its counts do not add up to {height} x {width} pixels")
    except (TypeError, ValueError, OverflowError) as error:
        raise Unsupported(
            f"a mask that is not valid COCO RLE ({error}). Give size as [height, width], and "
            "counts as a string or a list of run lengths"
        ) from None
    return _Masks(lambda: [(height, width, _compress(runs))], 1, runs.nbytes)


def _strings(texts: Sequence[str | None]) -> pa.Array:
    """Builds an Arrow array of strings from buffers.

    `pyarrow.array` would hold the GIL against the loop to import pandas.
    """
    offsets = np.cumsum([0, *(len(text or "") for text in texts)], dtype=np.int32)
    valid = np.packbits(np.array([text is not None for text in texts], bool), bitorder="little")
    buffers = (valid, offsets, "".join(filter(None, texts)).encode())
    return pa.Array.from_buffers(pa.string(), len(texts), list(map(pa.py_buffer, buffers)))


def _encode_all(parts: Sequence[_Masks]) -> list[_Encoded]:
    return [mask for part in parts for mask in part.encode()]


def _encode_pixels(
    pixels: Dense, has_nan: Dense | None, like_logits: Dense | None
) -> list[_Encoded]:
    if like_logits is not None and like_logits.values().any():
        warnings.warn(
            f"Float `masks` are cut at {_THRESHOLD}, but these have values below -1, as logits do. "
            "Log masks.sigmoid(), or masks > 0.",
            stacklevel=1,
        )
    count, height, width = pixels.shape
    broken = np.zeros(count, bool) if has_nan is None else has_nan.values()
    return [
        (height, width, None if is_broken else _compress(_run_lengths(mask)))
        for mask, is_broken in zip(pixels.values(), broken, strict=True)
    ]


def _run_lengths(mask: Array) -> Array:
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


def _compress(runs: Array) -> str:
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
