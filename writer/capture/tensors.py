"""Copies one tensor or array. A copy is needed because users reuse their buffers."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import numpy as np

from writer.capture.transfers import copy_later
from writer.format.arrays import Array
from writer.format.column_types import NUMBERS
from writer.format.rows.pieces import Dense, Unsupported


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
