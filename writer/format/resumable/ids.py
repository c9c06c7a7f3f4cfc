"""A set of ids. Integers are held as runs, so that millions of them take little room."""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence, Set
from itertools import chain
from typing import Any, TypeAlias

import msgspec
import numpy as np

from writer.format.arrays import Array

Id: TypeAlias = int | str | tuple[int | str, ...]

_OF_RUNS = "runs-"
NO_RUNS: Array = np.zeros((0, 2), np.int64)


def runs_of(ids: Sequence[Any] | Array) -> Array:
    """The first and last id of each run of consecutive integers, in the order given."""
    if not len(ids):
        return NO_RUNS
    if isinstance(ids, range) and ids.step == 1:
        return np.array([[ids[0], ids[-1]]])
    values = np.asarray(ids, np.int64)
    starts = np.flatnonzero(np.diff(values, prepend=values[0]) != 1)
    return np.column_stack([values[starts], values[np.append(starts[1:], len(values)) - 1]])


def are_integers(ids: Sequence[Id]) -> bool:
    return len(ids) > 0 and isinstance(ids[0], int)


def digest_of(ids: Sequence[Id]) -> str:
    """Identifies some ids in their order."""
    return _digest(runs_of(ids).tolist() if are_integers(ids) else list(ids))


def _digest(values: list[Any]) -> str:
    return hashlib.sha256(msgspec.json.encode(values)).hexdigest()[:16]


class IdSet(Set[Id]):
    """The integers in some `runs`, which may overlap, and any `others`."""

    def __init__(self, runs: Iterable[Array] = (), others: Iterable[Id] = ()) -> None:
        self.others = set(others)
        joined = np.concatenate([NO_RUNS, *runs])
        first, last = joined[np.argsort(joined[:, 0])].T
        last = np.maximum.accumulate(last)
        is_apart = (first[1:] > last[:-1]) & (first[1:] - last[:-1] != 1)
        starts = np.flatnonzero(np.append(len(first) > 0, is_apart))
        ends = np.append(starts[1:], len(first))[: len(starts)] - 1
        self.runs: Array = np.column_stack([first[starts], last[ends]])
        self._firsts, self._lasts = self.runs.T.copy()
        self._count = int((self._lasts - self._firsts + 1).sum()) + len(self.others)

    @staticmethod
    def of(ids: Sequence[Id]) -> IdSet:
        return IdSet([runs_of(ids)]) if are_integers(ids) else IdSet(others=ids)

    @classmethod
    def _from_iterable(cls, ids: Iterable[Any]) -> Any:
        return frozenset(ids)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Id]:
        integers = (range(first, last + 1) for first, last in self.runs.tolist())
        return chain(chain.from_iterable(integers), self.others)

    def __contains__(self, sample: object) -> bool:
        if not isinstance(sample, int):
            return sample in self.others
        at = bisect_right(self._firsts, sample)
        return bool(at and sample <= self._lasts[at - 1])

    def mask(self, ids: Sequence[Id]) -> Array:
        """Tells for each of `ids` whether it is in the set."""
        if not (are_integers(ids) and len(self.runs)):
            if not self.others:
                return np.zeros(len(ids), bool)
            return np.fromiter((one in self.others for one in ids), bool, len(ids))
        if isinstance(ids, range) and ids.step == 1:
            found = np.zeros(len(ids), bool)
            for first, last in self.runs.tolist():
                found[max(0, first - ids.start) : max(0, last + 1 - ids.start)] = True
            return found
        at = np.searchsorted(self._firsts, values := np.asarray(ids, np.int64), "right") - 1
        return np.asarray((at >= 0) & (values <= self._lasts[at]))

    def digest(self, like: str | None = None) -> str:
        """Identifies the set, in the way that the digest `like` was made. Version 2 had no runs."""
        if self.others or not self._count or (like and not like.startswith(_OF_RUNS)):
            return _digest(sorted(self))
        return _OF_RUNS + _digest(self.runs.tolist())
