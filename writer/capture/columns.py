"""Copies one column of a batch: a tensor, an array, or a list that may hold those.

A copy is needed because users reuse their buffers. Instance masks are copied as pixels, and the
background thread stores them in COCO's run-length form.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from writer.capture.transfers import copy_later
from writer.format.arrays import Array
from writer.format.column_types import NUMBERS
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
from writer.format.rows.values import Copier, kind_of

_MASK_THRESHOLD = 0.5


class NotABatch(Unsupported):
    """Raised for one value, where one for each sample was expected."""


class _TensorCopier(Copier):
    def array(self, array: Any, depth: int, *, in_dict: bool) -> Piece:
        if is_tensor(array):
            if array.is_nested:
                return self.values(array.unbind(), depth, in_dict=in_dict)
            return copy_tensor(array)
        array = np.asanyarray(array)
        if array.dtype.kind in "OUST":
            return self.values(array.tolist(), depth, in_dict=in_dict)
        return copy_array(array)

    def masks(self, value: Any) -> Piece | None:
        return capture_masks(value)


_COPIER = _TensorCopier()


def capture(values: Any, *, encode_masks: bool = False) -> Piece:
    """Copies one column's values, given as a tensor, an array or a list.

    Raises `Unsupported`, `NotABatch` or `TypeConflict`.
    """
    kind = kind_of(type(values))
    if kind == "list":
        return _COPIER.values(values, 0, in_dict=False, encode_masks=encode_masks)
    if kind != "array" or values.ndim == 0:
        raise NotABatch(kind)
    return _COPIER.array(values, 0, in_dict=False)


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # nobody holds a tensor before torch is imported
    return torch is not None and isinstance(value, torch.Tensor)


@cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def copy_array(array: Array) -> Dense:
    if isinstance(array, np.ma.MaskedArray):
        raise Unsupported("a masked array. Call .filled(value) on it first")
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    dtype = _dtype_name(array.dtype)
    if dtype not in NUMBERS:
        raise Unsupported(f"an array of dtype {dtype}. Convert it to numbers or strings")
    copy = np.array(array, order="C")
    return Dense(copy.view(np.uint16) if dtype == "bfloat16" else copy, dtype)


def copy_tensor(tensor: Any) -> Dense:
    """Copies a tensor to host memory.

    It never reads a CUDA tensor's values on this thread, which would wait for the GPU.
    """
    torch = sys.modules["torch"]
    if type(tensor).__name__ == "DTensor":
        raise Unsupported("DTensors inside a list. Log one DTensor for the batch")
    if type(tensor) is not torch.Tensor and _has_plain_storage(tensor):
        tensor = tensor.as_subclass(torch.Tensor)  # its own code would run at each step of the copy
    if tensor.requires_grad:
        tensor = tensor.detach()
    dtype = _dtype_name(tensor.dtype)
    if dtype not in NUMBERS or tensor.layout is not torch.strided or tensor.is_neg():
        tensor = _as_plain_numbers(tensor)
        dtype = _dtype_name(tensor.dtype)
    if dtype == "bfloat16":
        tensor = tensor.view(torch.int16)  # NumPy has no bfloat16, so carry the bits
    try:
        if tensor.is_cpu:
            return Dense(tensor.numpy().copy(), dtype)
        if tensor.is_cuda:
            return copy_later(tensor, dtype)
        return Dense(tensor.cpu().numpy(), dtype)
    except (TypeError, RuntimeError) as error:
        raise Unsupported(f"a tensor whose values cannot be read ({error})") from error


def _has_plain_storage(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not is_wrapper


def _as_plain_numbers(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if tensor.is_quantized:
        return tensor.dequantize()
    tensor = tensor.to_dense().resolve_conj().resolve_neg()
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    if _dtype_name(tensor.dtype) in NUMBERS:
        return tensor
    if _dtype_name(tensor.dtype).startswith("float8"):
        return tensor.float()
    raise Unsupported(f"a tensor of dtype {tensor.dtype}. Convert it with .float() or .long()")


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
        has_nan, masks = copy(total != total), masks > _MASK_THRESHOLD
    elif masks.dtype.itemsize > 1:
        masks = masks != 0
    pixels = copy(masks)
    return Masks(partial(_encode_pixels, pixels, has_nan, like_logits), len(pixels), pixels.nbytes)


def _encode_pixels(
    pixels: Dense, has_nan: Dense | None, like_logits: Dense | None
) -> list[Encoded]:
    if like_logits is not None and like_logits.values().any():
        raise Unsupported(
            f"Float `masks` are cut at {_MASK_THRESHOLD}, but these have values below -1, as "
            "logits do. Log masks.sigmoid(), or masks > 0."
        )
    count, height, width = pixels.shape
    broken = np.zeros(count, bool) if has_nan is None else has_nan.values()
    return [
        (height, width, None if is_broken else compress(count_runs(mask)))
        for mask, is_broken in zip(pixels.values(), broken, strict=True)
    ]
