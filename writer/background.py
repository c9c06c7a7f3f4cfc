"""Helpers for waiting: a call in a thread of its own, and pauses that grow between tries."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

Output = TypeVar("Output")


class BackgroundCall(Future[Output]):
    """The outcome of `work`, which starts at once in a daemon `thread`.

    An executor will not do, since Python waits for its threads at exit, even for one that hangs.
    """

    def __init__(self, work: Callable[[], Output], name: str) -> None:
        super().__init__()
        self.thread = threading.Thread(
            target=self._run, args=[work], name=f"gatherless-{name}", daemon=True
        )
        try:
            self.thread.start()
        except RuntimeError:  # Python 3.12 starts no thread while it exits
            self._run(work)

    def _run(self, work: Callable[[], Output]) -> None:
        try:
            self.set_result(work())
        except BaseException as error:
            self.set_exception(error)


def backoff(first_seconds: float, longest_seconds: float, growth: float = 2) -> Iterator[float]:
    """Yields the pause before each new try, without end."""
    pause = first_seconds
    while True:
        yield (pause := min(pause, longest_seconds))
        pause *= growth
