"""Copies a batch of CPU tensors that has the names, dtypes and shapes of the last one.

The last one passed every check, so `log` does little more than copy.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from writer.capture.batch import Batch
from writer.format.arrays import Array
from writer.format.records import Layout
from writer.format.rows.pieces import Dense


class FastPath:
    """Copies batches that have the form of one that passed every check, without checking again."""

    def __init__(self, views: list[Array], batch: Batch, layout: Layout) -> None:
        self._tensor = sys.modules["torch"].Tensor
        self._forms = [(view.shape, view.dtype) for view in views]
        self.names, self.dtypes = [*batch.columns], [str(view.dtype) for view in views]
        self.rows, self.nbytes, self.layout = batch.rows, batch.nbytes, layout

    @staticmethod
    def like(
        index: Any, columns: Mapping[str, Any], batch: Batch, layout: Layout
    ) -> FastPath | None:
        """A fast path for batches like this one.

        None unless NumPy can view every value as it is.
        """
        torch, values = sys.modules.get("torch"), (index, *columns.values())
        if torch is None or any(type(value) is not torch.Tensor for value in values):
            return None
        try:
            views = [value.numpy() for value in values]
        except (TypeError, RuntimeError):
            return None
        plain = index.ndim == 1 and not any(view.dtype.kind == "c" for view in views)
        ids_fit = views[0].dtype != "uint64"  # else each batch's ids must be checked
        return FastPath(views, batch, layout) if plain and ids_fit else None

    def copy(self, index: Any, columns: Mapping[str, Any]) -> FastPathBatch | None:
        """Copies the batch, or returns None if it is not like the last."""
        if [*columns] != self.names:
            return None
        copies = []
        for value, form in zip((index, *columns.values()), self._forms):  # noqa: B905 (slower)
            if type(value) is not self._tensor:
                return None
            try:
                view = value.numpy()
            except (TypeError, RuntimeError):
                return None
            if (view.shape, view.dtype) != form:
                return None
            copies.append(view.copy())
        return FastPathBatch(self, copies)


class FastPathBatch:
    """The arrays that the fast path copied. They become a `Batch` on the background thread."""

    __slots__ = ("_copies", "_fast_path", "nbytes", "rows")

    def __init__(self, fast_path: FastPath, copies: list[Array]) -> None:
        self._fast_path, self._copies = fast_path, copies
        self.rows, self.nbytes = fast_path.rows, fast_path.nbytes

    def to_batch(self) -> Batch:
        index, *columns = map(Dense, self._copies, self._fast_path.dtypes)
        return Batch(index, dict(zip(self._fast_path.names, columns, strict=True)), None)
