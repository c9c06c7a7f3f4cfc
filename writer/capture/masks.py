"""Copies a sample's instance masks. The background thread stores them in COCO's run-length form."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from writer.capture.tensors import copy_array, copy_tensor, is_tensor
from writer.format.rows.pieces import Dense, Piece, Unsupported
from writer.format.rows.run_lengths import (
    Encoded,
    Masks,
    as_one_row,
    compress,
    copy_runs,
    count_runs,
    holds_runs,
)

_THRESHOLD = 0.5


def capture_masks(value: Any) -> Piece | None:
    """One sample's masks as one row, or None if `value` has no form that masks take."""
    if getattr(value, "ndim", None) == 4 and value.shape[1] == 1:
        value = value[:, 0]
    if _is_array(value, ndim=3):
        return as_one_row([_copy_pixels(value)])
    if isinstance(value, list | tuple) and value and all(map(_is_one_mask, value)):
        return as_one_row([_copy_one(one) for one in value])
    return None


def _is_array(value: Any, ndim: int) -> bool:
    numeric = is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")
    return numeric and value.ndim == ndim


def _is_one_mask(value: Any) -> bool:
    return _is_array(value, 2) or holds_runs(value)


def _copy_one(mask: Any) -> Masks:
    return copy_runs(mask) if isinstance(mask, Mapping) else _copy_pixels(mask[None])


def _copy_pixels(masks: Any) -> Masks:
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
    return Masks(partial(_encode_pixels, pixels, has_nan, like_logits), len(pixels), pixels.nbytes)


def _encode_pixels(
    pixels: Dense, has_nan: Dense | None, like_logits: Dense | None
) -> list[Encoded]:
    if like_logits is not None and like_logits.values().any():
        raise Unsupported(
            f"Float `masks` are cut at {_THRESHOLD}, but these have values below -1, as logits do. "
            "Log masks.sigmoid(), or masks > 0."
        )
    count, height, width = pixels.shape
    broken = np.zeros(count, bool) if has_nan is None else has_nan.values()
    return [
        (height, width, None if is_broken else compress(count_runs(mask)))
        for mask, is_broken in zip(pixels.values(), broken, strict=True)
    ]
