"""Reads ids as Python values, whichever form they come in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from writer.capture.batch import Batch
from writer.errors import InputError
from writer.format.messages import some_of
from writer.format.resumable.ids import Id
from writer.format.rows.pieces import Piece


def values_of(piece: Piece) -> list[Any]:
    """Returns an index or a `draw` column as integers, strings or tuples."""
    values = piece.to_arrow().to_pylist()
    return [tuple(one.values()) for one in values] if isinstance(piece.type, dict) else values


def checked_ids(ids: Any, size: int) -> Sequence[Id]:
    """Returns the ids given to `remaining`, as `log` would store them. Raises `InputError`."""
    if isinstance(ids, str | bytes | Set | Mapping) or not hasattr(ids, "__len__"):
        raise InputError(
            "remaining() takes a DataLoader, or a range or list of ids in the same order on every "
            f"worker, but got a {type(ids).__name__}. For a stream, skip the ids in writer.done."
        )
    if len(ids) != size:
        raise InputError(
            f"remaining() was given {len(ids):,} samples, but size={size:,} was declared. Give it "
            "the whole dataset, and pass size=len(dataset)."
        )
    if isinstance(ids, range) or not size:
        return ids if size else []
    listed = values_of(Batch.check(ids if hasattr(ids, "ndim") else list(ids), {}).index)
    if len(set(listed)) < len(listed):
        repeated = [one for one, count in Counter(listed).items() if count > 1]
        raise InputError(
            f"remaining() was given ids {some_of(repeated)} twice. Each must name one sample."
        )
    return listed


class DoneIds(Set[Id]):
    """The ids that were durable when the Writer opened. It takes an id in any of its forms."""

    def __init__(self, ids: Set[Id]) -> None:
        self._ids = ids

    @classmethod
    def _from_iterable(cls, ids: Iterable[Any]) -> Any:
        return frozenset(ids)

    def __contains__(self, sample: object) -> bool:
        found = _plain(sample)
        if isinstance(found, tuple) and not isinstance(next(iter(self._ids), ()), tuple):
            if len(found) != 1:
                raise InputError(f"Ask writer.done about one id, and not a batch of {len(found)}.")
            (found,) = found
        return found in self._ids

    def __iter__(self) -> Iterator[Id]:
        return iter(self._ids)

    def __len__(self) -> int:
        return len(self._ids)


def _plain(sample: Any) -> Any:
    sample = sample.tolist() if hasattr(sample, "tolist") else sample
    return tuple(map(_plain, sample)) if isinstance(sample, list | tuple) else sample
