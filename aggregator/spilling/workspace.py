"""Runs tasks whose large outputs are put aside as pieces, for later tasks to load."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar
from weakref import WeakSet

from aggregator.parallel import map_in_threads
from aggregator.spilling.files import SpillFile

Item = TypeVar("Item")
Output = TypeVar("Output")

# A file's space is freed with its last piece, so pieces that are used together share one.
_FILES_PER_SCATTER = 16


class Piece(Protocol):
    """A value that has been put aside. It is freed with the last reference to it."""

    def load(self) -> Any:
        """Returns the value, whose arrays may be read-only."""


@dataclass(frozen=True)
class Held:
    """A piece that stays in memory."""

    value: Any

    def load(self) -> Any:
        return self.value


Pieces: TypeAlias = list[Piece | None]


class Workspace(Protocol):
    """Where tasks run and their pieces are kept. A task is pure, so it may be run twice."""

    def map(self, work: Callable[[Item], Output], items: Iterable[Item]) -> Iterator[Output]:
        """Applies `work` to each item, in order. Items may hold pieces, but `work` may not."""

    def scatter(
        self,
        work: Callable[[Item], tuple[Output, Sequence[Any]]],
        items: Iterable[Item],
        count: int,
    ) -> Iterator[tuple[Output, Pieces]]:
        """Like `map`, where `work` also gives `count` values to put aside. None stays None."""

    def close(self) -> None:
        """Frees the pieces that are left."""


class LocalWorkspace:
    """Runs so many tasks at once in threads, and keeps their pieces in temporary files."""

    def __init__(self, at_once: int) -> None:
        self._at_once, self._files = at_once, WeakSet[SpillFile]()

    def map(self, work: Callable[[Item], Output], items: Iterable[Item]) -> Iterator[Output]:
        return map_in_threads(work, items, self._at_once)

    def scatter(
        self,
        work: Callable[[Item], tuple[Output, Sequence[Any]]],
        items: Iterable[Item],
        count: int,
    ) -> Iterator[tuple[Output, Pieces]]:
        files = [SpillFile() for _ in range(min(count, _FILES_PER_SCATTER))]
        self._files.update(files)

        def run(item: Item) -> tuple[Output, Pieces]:
            output, values = work(item)
            return output, [
                None if value is None else files[at * len(files) // count].put(value)
                for at, value in enumerate(values)
            ]

        return self.map(run, items)

    def close(self) -> None:
        for file in list(self._files):
            file.close()


def columns_of(rows: Sequence[Pieces], count: int) -> list[list[Piece]]:
    """Lists, for each number, that piece of every task that gave one."""
    return [[piece for row in rows if (piece := row[at])] for at in range(count)]
