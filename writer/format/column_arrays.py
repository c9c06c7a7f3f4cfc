"""Gives a column of the merged predictions back as NumPy arrays of its logged shape and dtype."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from writer.errors import InputError
from writer.format import arrays, paths
from writer.format.arrays import Array
from writer.format.column_types import unnest
from writer.format.columns import INDEX
from writer.format.layouts import merge_layouts
from writer.format.messages import some_of
from writer.format.records import Layout, Marker, read_if_valid
from writer.format.resumable.records import Seal
from writer.storage.folder import Folder

_BATCH_BYTES = 16 << 20


class Ragged(InputError):
    """Raised when the samples of a column differ in shape."""


class ArrayColumn:
    """One column, or what its dicts have under a key, as in `pred/boxes`.

    Raises `InputError` for whatever could not equal what was logged.
    """

    def __init__(self, predictions: pq.ParquetFile, name: str, attempt: Folder) -> None:
        self._file, self.name, self.rows = predictions, name, predictions.metadata.num_rows
        names, layout = predictions.schema_arrow.names, _read_layout(attempt)
        owners = [one for one in names if f"{name}/".startswith(f"{one}/")]
        if not owners:
            raise InputError(_explain_absence(name, names, layout, self.rows))
        self._column = max(owners, key=len)
        self._keys, self._depth, self._leaf = _descend(
            self._column, name, predictions.schema_arrow.field(self._column).type
        )
        logged = layout.columns.get(self._column, "null") if layout else "null"
        for key in self._keys:
            inside = unnest(logged)[0]
            logged = inside["struct"].get(key, "null") if isinstance(inside, dict) else "null"
        # It is stored as float32. NumPy has no bfloat16, so that stays so.
        self._is_half = unnest(logged)[0] == "float16" and pa.types.is_float32(self._leaf)

    def read(self) -> Array | list[Any]:
        """One array, or if the samples differ in shape, a list with an array for each."""
        whole, done = None, 0
        try:
            for block in self.blocks():
                if whole is None:
                    whole = np.empty((self.rows, *block.shape[1:]), block.dtype)
                whole[done : (done := done + len(block))] = block
        except Ragged:
            parts = [self._take_apart(values) for values in self._batches()]
            usual = [_only_length(*sizes) for sizes in zip(*(one for _, one in parts), strict=True)]
            return [row for flat, lengths in parts for row in _split(flat, lengths, usual)]
        assert whole is not None
        return whole

    def blocks(self) -> Iterator[Array]:
        """Yields the rows in order, in one block or more. Raises `Ragged`."""
        shape = None
        for values in self._batches():
            flat, lengths = self._take_apart(values)
            shape = shape or [int(level[0]) if len(level) else 0 for level in lengths]
            for level, size in zip(lengths, shape, strict=True):
                if (other := level[level != size]).size:
                    raise Ragged(f"{self.name!r} has lists of {size:,} and of {other[0]:,} values")
            yield flat.reshape(len(values), *shape, *flat.shape[1:])

    def _batches(self) -> Iterator[pa.Array]:
        if not self.rows:
            yield pa.nulls(0, self._file.schema_arrow.field(self._column).type)
            return
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        size = max(1, self.rows * _BATCH_BYTES // max(1, sum(g.total_byte_size for g in groups)))
        wanted = list(dict.fromkeys([INDEX, self._column]))
        for batch in self._file.iter_batches(min(size, 1 << 16), columns=wanted, use_threads=False):
            values = batch.column(self._column)
            for key in self._keys:
                values = _field(values, key)
            if (row := _first_with_null(values)) is not None:
                (sample,) = arrays.ids_at(batch.column(INDEX), np.array([row]))
                raise InputError(
                    f"{self.name!r} holds None for id {sample!r}, which an array cannot. "
                    "to_pandas() and a .parquet export keep it."
                )
            yield values

    def _take_apart(self, values: pa.Array) -> tuple[Array, list[Array]]:
        """What lies inside all the lists, and the lists' lengths at each level."""
        lengths = []
        for _ in range(self._depth):
            values, level = arrays.unwrap(values)
            lengths.append(level)
        if pa.types.is_struct(values.type):  # tuple ids
            parts = list(map(_flat, values.flatten()))
            return np.stack(parts, axis=1), lengths
        return _flat(values).astype(np.float16) if self._is_half else _flat(values), lengths


def _flat(values: pa.Array) -> Array:
    if pa.types.is_string(values.type) or pa.types.is_binary(values.type):
        # NumPy's own strings pad every value to the longest, and lose trailing NULs.
        return np.array(values.to_pylist(), object)
    return arrays.to_numpy(values)


def _read_layout(attempt: Folder) -> Layout | None:
    if seal := read_if_valid(attempt, paths.SEAL, Seal):
        return seal.terms.layout
    layouts: dict[str, Layout] = {}
    for rank in paths.ranks_with("marker", attempt.list().files):
        marker = read_if_valid(attempt, paths.record_file(rank, "marker"), Marker)
        if marker and marker.layout:
            layouts[f"rank {rank}"] = marker.layout
    return merge_layouts(layouts)


def _explain_absence(name: str, names: list[str], layout: Layout | None, rows: int) -> str:
    if layout and name in layout.batch_values:
        return f"{name!r} was logged for whole batches, so it has no value for each sample."
    if not rows:
        return f"There is no column {name!r}, since the evaluation has no samples."
    return f"There is no column {name!r}. There are {some_of(names, shown=50)}."


def _descend(path: str, name: str, kind: pa.DataType) -> tuple[list[str], int, pa.DataType]:
    """Follows `name` into a column's dicts. Gives the keys, the lists on the way, and the leaf."""
    keys: list[str] = []
    depth = 0
    while True:
        while pa.types.is_list(kind):
            kind, depth = kind.value_type, depth + 1
        inside = {f"{path}/{f.name}": f for f in kind} if pa.types.is_struct(kind) else {}
        if path == name and (not inside or name == INDEX):
            return keys, depth, kind
        if path == name and keys[-1:] == ["masks"] and {*kind.names} == {"size", "counts"}:
            raise InputError(
                f"{name!r} was thresholded and stored run-length encoded, so the logged pixels are "
                "gone. Take the masks from to_pandas(), and give each to pycocotools.mask.decode."
            )
        matching = [one for one in inside if f"{name}/".startswith(f"{one}/")]
        if not matching:
            choices = f"dicts, so name one of {some_of(list(inside), shown=50)}"
            raise InputError(f"{path!r} holds {choices if inside else 'no dicts'}, not {name!r}.")
        path = max(matching, key=len)
        keys.append(inside[path].name)
        kind = inside[path].type


def _field(values: pa.Array, key: str) -> pa.Array:
    """One key's values, inside whatever lists hold the dicts."""
    if not pa.types.is_list(values.type):
        return arrays.field_of(values, key)
    items, lengths = arrays.unwrap(values)
    missing = values.is_null() if values.null_count else None
    return arrays.lists_of(_field(items, key), lengths, missing)


def _first_with_null(values: pa.Array) -> int | None:
    if values.null_count:
        return int(arrays.to_numpy(values.is_null()).argmax())
    if not pa.types.is_list(values.type):
        return None
    items, lengths = arrays.unwrap(values)
    position = _first_with_null(items)
    return None if position is None else arrays.owner_of(position, lengths)


def _only_length(*lengths: Array) -> int:
    found = np.unique(np.concatenate(lengths))
    return int(found[0]) if len(found) == 1 else 0


def _split(flat: Array, lengths: list[Array], usual: list[int]) -> list[Any]:
    """An array for each list of the first level, or a list of arrays where it is itself ragged.

    An empty list has no inner lengths, so it takes the `usual` ones: no boxes are [0, 4].
    """
    offsets = [np.concatenate([[0], np.cumsum(level, dtype=np.int64)]) for level in lengths]

    def one(level: int, at: int) -> Any:
        start, stop, shape = at, at + 1, []
        for inner in range(level, len(lengths)):
            sizes = lengths[inner][start:stop]
            if (sizes != sizes[:1]).any():
                return [one(level + 1, item) for item in range(*offsets[level][at : at + 2])]
            shape.append(int(sizes[0]) if len(sizes) else usual[inner])
            start, stop = offsets[inner][start], offsets[inner][stop]
        return flat[start:stop].reshape(shape).copy()

    return [one(0, at) for at in range(len(lengths[0]))]
