"""Copies one column of a batch, whatever its form."""

from __future__ import annotations

from typing import Any

import numpy as np

from writer.capture.masks import capture_masks
from writer.capture.tensors import copy_array, copy_tensor, is_tensor
from writer.format.rows.pieces import Piece, Unsupported
from writer.format.rows.values import Copier, kind_of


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
