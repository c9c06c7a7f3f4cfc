"""Takes samples, batches and models' outputs apart into their fields."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np

from writer.format.arrays import Array

Path = tuple[Any, ...]
Parts = dict[Path, Array]

_MAX_DEPTH, _MAX_PARTS = 5, 20_000


def named_fields(value: Any) -> Mapping[Any, Any] | None:
    """The fields of a mapping, dataclass, named tuple or namespace. Anything else gives None."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return vars(value) if isinstance(value, SimpleNamespace) else None


def walk(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each innermost value with the way to it, and each list or tuple, whose path ends in `...`."""
    are_numbers = type(value) is list and value and isinstance(value[0], int | float)
    is_array = not isinstance(value, Mapping) and hasattr(value, "dtype")
    if are_numbers or is_array or hasattr(type(value), "batch_sizes"):
        yield path, value
    elif len(path) < _MAX_DEPTH:
        if isinstance(value, list | tuple):
            yield (*path, ...), value
            fields: Any = dict(enumerate(value))
        elif not (fields := named_fields(value) or getattr(value, "__dict__", {})):
            yield path, value
        for key, inner in fields.items():
            yield from walk(inner, (*path, key))


def shape_of(value: Any) -> tuple[int, ...]:
    with suppress(TypeError, RuntimeError):  # it is one number, or a nested tensor
        return tuple(value.shape) if hasattr(value, "shape") else (len(value),)
    return ()


def copied(sample: Any) -> Any:
    """A deep copy. `deepcopy` alone would copy the whole of what a tensor is a view of."""
    tensors = (one for _, one in islice(walk(sample), _MAX_PARTS) if hasattr(one, "detach"))
    try:
        return copy.deepcopy(sample, {id(one): one.detach().clone() for one in tensors})
    except Exception:  # it holds an open file, or the like
        return copy.copy(sample) if isinstance(sample, dict | list) else sample


def parts_of(batch: Any) -> Parts:
    """Copies of a batch's values, as arrays. Texts are hashed, and so is each item of a list."""
    parts = {}
    for path, value in islice(walk(batch), _MAX_PARTS):
        with suppress(TypeError, ValueError, RuntimeError):  # NumPy cannot hold it
            if path[-1:] == (...,):
                value = [hash(digest(parts_of(one))) for one in value]
            if (array := _as_array(value)).size and array.dtype.kind in "biuf":
                parts[path] = array
    return parts


def digest(parts: Parts) -> tuple[Any, ...]:
    """What is equal for equal batches, and empty for one that holds nothing."""
    values = ((at, one) for at, one in parts.items() if at[-1:] != (...,))
    return tuple((at, one.shape, hash(one.tobytes())) for at, one in values)


def _as_array(value: Any) -> Array:
    if hasattr(type(value), "batch_sizes"):  # a PackedSequence, whose order unpacking restores
        from torch.nn.utils.rnn import pad_packed_sequence

        value = pad_packed_sequence(value)[0]
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if "bfloat" in str(value.dtype) else value).numpy()
    array = np.array(value)
    if array.dtype.kind in "SU":
        return np.array([hash(text) for text in array.flat]).reshape(array.shape)
    return array
