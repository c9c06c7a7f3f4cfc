"""Takes samples, batches and models' outputs apart into their fields."""

from __future__ import annotations

import dataclasses
from collections import UserDict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np

Path = tuple[Any, ...]
# One value for each sample or row. Numbers are arrays, and what cannot be compared is None.
Column = Sequence[Any]

_MAX_DEPTH, _MAX_FIELDS = 4, 32


def named_fields(value: Any) -> Mapping[Any, Any] | None:
    """The fields of a mapping, dataclass, named tuple or namespace. Anything else gives None."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return vars(value) if isinstance(value, SimpleNamespace) else None


def values_in(sample: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each string, number, array or list of numbers in a sample, with the way to it."""
    if is_value(sample):
        yield path, sample
    elif len(path) < _MAX_DEPTH:
        for key, inner in _parts(sample):
            yield from values_in(inner, (*path, key))


def columns_of_samples(samples: Sequence[Any]) -> Mapping[Path, Column]:
    columns: dict[Path, list[Any]] = {}
    for at, sample in enumerate(samples):
        for path, value in values_in(sample):
            if path not in columns:
                columns[path] = [None] * len(samples)
            columns[path][at] = _comparable(value)
    return columns


def columns_of_batch(
    batch: Any, count: int, path: Path = ()
) -> Iterator[tuple[Path, list[Column]]]:
    """Each part of a batch that may have a row for each sample, with each way to read its rows.

    The path of a part that is read across a list of samples holds `...`.
    """
    if hasattr(batch, "batch_sizes") or isinstance(batch, str | bytes):
        yield path, []  # a PackedSequence remembers its order, and unpacking restores it
    elif is_value(batch):
        array = _comparable(batch)
        if not isinstance(array, np.ndarray):
            yield path, []
        elif array.ndim:
            time_may_be_first = array.ndim > 1 and len(array) > 1
            axes = [array, array.swapaxes(0, 1)] if time_may_be_first else [array]
            yield path, [_Rows(one) for one in axes]
    elif len(path) < _MAX_DEPTH:
        parts = _parts(batch)
        if type(batch) in (list, tuple) and (path or _may_list_samples(batch, count)):
            for inner, column in columns_of_samples(batch).items():
                yield (*path, ..., *inner), [column]
            if path:
                return
        for key, inner in parts:
            yield from columns_of_batch(inner, count, (*path, key))


def first_length(batch: Any, depth: int = 0) -> int | None:
    """The length of a batch's first array or inner list, which is usually its number of rows."""
    if shape := getattr(batch, "shape", None):
        return int(shape[0])
    if depth and type(batch) in (list, tuple):
        return len(batch)
    if depth < _MAX_DEPTH and not isinstance(batch, str):
        for _, inner in _parts(batch):
            if (length := first_length(inner, depth + 1)) is not None:
                return length
    return None


def is_value(value: Any) -> bool:
    if type(value) is list:
        return bool(value) and isinstance(value[0], int | float)
    return isinstance(value, str | bytes | int | float) or hasattr(value, "dtype")


class _Rows(Sequence[Any]):
    """An array's rows, made only when they are asked for."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, at: Any) -> Any:
        return self._array[at, ...]


def _may_list_samples(batch: Sequence[Any], count: int) -> bool:
    are_alike = len({type(one) for one in batch}) == 1
    return are_alike and not all(first_length([one]) == count for one in batch)


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if type(value) in (list, tuple):
        return list(enumerate(value[:_MAX_FIELDS]))
    if isinstance(value, UserDict):
        value = value.data
    is_lazy = isinstance(value, Mapping) and not isinstance(value, dict)  # reading may load a file
    fields = None if is_lazy else named_fields(value)
    if fields is None:
        fields = getattr(value, "__dict__", {})
    return list(islice(fields.items(), _MAX_FIELDS))


def _comparable(value: Any) -> Any:
    if isinstance(value, str | bytes):
        return value
    try:
        if hasattr(value, "detach"):
            if not value.is_cpu:  # reading it would wait for the device
                return None
            value = value.detach().numpy()
        elif not isinstance(value, np.ndarray | np.generic | list | int | float):
            return None  # it may be on a disk or a device
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):  # ragged, sparse, or a type that NumPy lacks
        return None
    return array if array.dtype.kind in "biuf" else None
