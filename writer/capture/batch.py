"""Turns the arguments of one `log` call into a private copy, or says what is wrong with them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from writer.capture.batch_values import Mean, Sum
from writer.capture.columns import NotABatch, capture, is_tensor
from writer.capture.dtensor import TensorParts, localise
from writer.capture.forms import (
    are_views_of_one,
    as_list_or_array,
    has_an_id_a_row,
    is_plain_array,
    undo_collate,
)
from writer.capture.slabs import PinnedBuffer
from writer.capture.transfers import copying_together
from writer.errors import InputError
from writer.format import column_types
from writer.format.column_types import INTEGERS, NUMBERS, TypeConflict, is_leaf
from writer.format.columns import INDEX, PRED, TARGET, leaf_of
from writer.format.records import BatchValueKind
from writer.format.rows.pieces import Dense, Piece, Structs, Unsupported, parts_of
from writer.format.rows.values import MAX_DEPTH, key_name, with_one_type

_ID_TYPES = INTEGERS | {"string"}
_SQUEEZED = "If .squeeze() dropped the dimension of a batch of one, use .squeeze(-1)."


class BatchValue(NamedTuple):
    """A copy of one `Mean` or `Sum`, with its weight."""

    kind: BatchValueKind
    value: Piece
    weight: Piece


class Batch:
    """A private copy of what one `log` call was given."""

    __slots__ = (
        "batch_values",
        "columns",
        "index",
        "maybe_transposed",
        "nbytes",
        "rows",
        "tensor_parts",
    )

    def __init__(
        self, index: Piece, columns: dict[str, Piece], tensor_parts: TensorParts | None
    ) -> None:
        self.index, self.columns, self.tensor_parts = index, columns, tensor_parts
        self.batch_values: dict[str, BatchValue] = {}
        # The lists that would look the same had they been transposed, each with its fix.
        self.maybe_transposed: dict[str, str] = {}
        self.rows = len(index)
        self.nbytes = index.nbytes
        for piece in columns.values():
            self.nbytes += piece.nbytes

    @staticmethod
    def capture(index: Any, columns: Mapping[str, Any], pinned: PinnedBuffer) -> Batch:
        """Copies and checks the arguments of `log`, joining nested keys with `/`.

        Raises `InputError`, naming the column.
        """
        with copying_together(pinned):
            return Batch.check(index, columns)

    @staticmethod
    def check(index: Any, columns: Mapping[str, Any]) -> Batch:
        """Does what `capture` does, but leaves CUDA tensors where they are until they are read."""
        index, columns, tensor_parts = localise(index, columns)
        batch = Batch(_capture_index(as_list_or_array(index)), {}, tensor_parts)
        if type(index) is list and batch.rows and not isinstance(index[0], int):
            batch._note_if_square(INDEX, index)
        for name, values in columns.items():
            batch._add(name, values)
        return batch

    def _add(self, name: str, values: Any) -> None:
        try:
            if name == INDEX or name in self.columns or name in self.batch_values:
                raise InputError(f"Column {name!r} is given twice. Rename one of them.")
            if is_plain_array(values):
                self._add_column(name, values)
            elif isinstance(values, (Mean, Sum)):
                self._add_batch_value(name, values)
            elif (
                name.endswith("logits") and leaf_of(name) == "logits" and hasattr(values, "logits")
            ):
                self._add(name, values.logits)  # a model's whole output, as Transformers gives it
            elif isinstance(values, Mapping):
                if name.count("/") > MAX_DEPTH:
                    raise Unsupported(f"dicts nested over {MAX_DEPTH} deep. Flatten them")
                for key, inner in values.items():
                    self._add(f"{name}/{key_name(key)}", inner)
            else:
                self._add_column(name, as_list_or_array(values))
                self._note_if_square(name, values)
        except NotABatch as error:
            raise InputError(_explain_single_value(name, str(error), self.rows)) from None
        except Unsupported as error:
            raise InputError(f"Column {name!r} holds {error}.") from None
        except TypeConflict as conflict:
            raise InputError(
                f"Column {name!r} mixes {conflict}. Give every sample the same type."
            ) from None

    def _add_column(self, name: str, values: Any) -> None:
        if isinstance(values, (list, tuple)):
            scored = leaf_of(name) in (PRED, TARGET)
            piece = capture(with_one_type(name, values), encode_masks=scored)
        else:
            piece = capture(values)
        if len(piece) != self.rows:
            hint = f" {_SQUEEZED}" if self.rows == 1 else ""
            if self.rows and (fix := undo_collate(values, self.rows)):
                hint = f" If a DataLoader's default collate transposed this list, pass {fix}."
            raise InputError(
                f"Column {name!r} has {len(piece)} values, but the index has {self.rows}. "
                f"Give one value for each sample, with the batch as the first dimension.{hint}"
            )
        self.columns[name] = piece
        self.nbytes += piece.nbytes

    def _note_if_square(self, name: str, values: Any) -> None:
        fix = type(values) is list and self.rows > 1 and undo_collate(values, self.rows)
        if fix and not (has_an_id_a_row if name == INDEX else are_views_of_one)(values):
            self.maybe_transposed[name] = fix

    def _add_batch_value(self, name: str, marked: Mean | Sum) -> None:
        weight = marked.weight if isinstance(marked, Mean) else None
        if isinstance(marked.value, Mapping):
            inner = {
                key: Mean(value, weight) if isinstance(marked, Mean) else Sum(value)
                for key, value in marked.value.items()
            }
            self._add(name, inner)
            return
        value = BatchValue(
            "mean" if isinstance(marked, Mean) else "sum",
            _capture_number(marked.value),
            _capture_number(self.rows if weight is None else weight),
        )
        self.batch_values[name] = value
        self.nbytes += value.value.nbytes + value.weight.nbytes + 16 * self.rows


def _capture_number(number: Any) -> Piece:
    if getattr(number, "shape", None) == (1,):
        number = number[0]
    piece = capture([number])
    if not is_leaf(piece.type, NUMBERS):
        raise Unsupported(
            "a Mean or Sum of something that is not one number. If it has a value for each "
            "sample, log it as it is"
        )
    return piece


def _explain_single_value(name: str, kind: str, rows: int) -> str:
    if kind in ("null", "string", "binary"):
        return (
            f"Column {name!r} is a single {'None' if kind == 'null' else kind}. Give a list with "
            "one value for each sample, or leave the column out."
        )
    if rows == 1 and kind == "array":
        return (
            f"Column {name!r} is one number, with no batch dimension. {_SQUEEZED} If it is a "
            "value for the whole batch, say which: Mean(value) or Sum(value)."
        )
    return (
        f"Column {name!r} is one number for the whole batch. Say what it is: Mean(value), "
        "Mean(value, weight=tokens) or Sum(value). Or give one value for each sample."
    )


def _capture_index(index: Any) -> Piece:
    try:
        if isinstance(index, (list, tuple)) and index and not isinstance(index[0], int):
            return _capture_listed_ids(index)
        if getattr(index, "ndim", None) == 2:
            parts = {str(at): _capture_ids(index[:, at]) for at in range(index.shape[1])}
            return Structs(parts, len(index))
        return _capture_ids(index)
    except NotABatch:
        raise InputError(
            "The index must be a batch of ids, one for each sample. A lone integer is nearly "
            "always the batch counter: take the ids from `for index, batch in indexed(loader)`. "
            f"For a single sample, write [id]. {_SQUEEZED}"
        ) from None
    except (Unsupported, TypeConflict) as error:
        raise InputError(
            f"The index must hold integers, strings or tuples of those, but holds {error}."
        ) from None


def _capture_listed_ids(ids: Any) -> Piece:
    if any(getattr(one, "ndim", 0) for one in ids):
        raise Unsupported("arrays. If a DataLoader collated tuple ids, pass list(zip(*ids))")
    if not isinstance(ids[0], tuple | list):
        return _capture_ids(ids)
    if not all(isinstance(one, tuple | list) and 0 < len(one) == len(ids[0]) for one in ids):
        raise Unsupported("tuples of different lengths")
    parts = zip(*ids, strict=True)
    return Structs({str(at): _capture_ids(part) for at, part in enumerate(parts)}, len(ids))


def _capture_ids(ids: Any) -> Piece:
    piece = capture(ids)
    if not is_leaf(piece.type, _ID_TYPES) and len(piece):
        raise Unsupported(column_types.describe(piece.type))
    if piece.type in ("uint64", "int") and any(map(_passes_int64, parts_of(piece))):
        raise Unsupported("integers of 2**63 or more. Log them as strings")
    may_hold_none = not isinstance(piece, Dense) and not is_tensor(ids)
    if may_hold_none and any(one is None for one in ids):
        raise Unsupported("None")
    return piece


def _passes_int64(ids: Piece) -> bool:
    """Whether some id is too large. Those still on a device fail later, as they are encoded."""
    if not (isinstance(ids, Dense) and ids.dtype == "uint64" and ids.is_filled):
        return False
    return bool((ids.values() >= 2**63).any())
