"""Makes one call of a scorer's function, checks what it returns, and limits concurrent calls."""

from __future__ import annotations

import inspect
import math
import os
import threading
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping
from concurrent.futures import wait
from functools import cache
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypeAlias

from writer.background import BackgroundCall
from writer.format.messages import without_secrets

if TYPE_CHECKING:
    import asyncio

Sample: TypeAlias = dict[str, Any]
Cell: TypeAlias = bool | int | float | str | None
# One value, for the column that is named after the scorer, or a value for each column.
Answer: TypeAlias = Cell | dict[str, Cell]

_MAX_CHARACTERS = 1 << 20
_RETURN = "Return a number, a bool, or a dict of numbers, bools and strings."
_loop_lock = threading.Lock()
# Once every call is this old they may all be hung, so a waiting evaluation gets one call more.
STUCK_SECONDS = 10.0


class CallFailed(Exception):
    """One try gave no verdict. The message completes "It ..."."""


class BadAnswer(CallFailed):
    """The function returned what no column can hold, which another try would not change."""


def _timed_out(seconds: float) -> CallFailed:
    return CallFailed(f"did not finish in {seconds:g} s (timeout)")


def call_here(function: Callable[[Sample], Any], timeout: float | None, sample: Sample) -> Answer:
    """Raises `CallFailed`. A thread cannot be killed, so a late call's result is just ignored."""
    if timeout is None:
        return _call(function, sample, None)
    future = BackgroundCall(lambda: _call(function, sample, timeout), "scorer")
    if wait([future], timeout).not_done:
        raise _timed_out(timeout)
    return future.result()


def _call(function: Callable[[Sample], Any], sample: Sample, timeout: float | None) -> Answer:
    try:
        value = function(sample)
        return _as_answer(_awaited(value, timeout) if inspect.isawaitable(value) else value)
    except (CallFailed, KeyboardInterrupt):
        raise
    except BaseException as error:  # a unit test may well call exit()
        raise _raised(error) from None


def _raised(error: BaseException) -> CallFailed:
    said = without_secrets(str(error))  # before it is cut, which could leave half a password
    return CallFailed(_storable(f"raised {type(error).__name__}: {said:.500}".rstrip(": ")))


def _awaited(awaitable: Awaitable[Any], timeout: float | None) -> Any:
    import asyncio

    async def run() -> Any:
        try:
            return await awaitable
        except (SystemExit, KeyboardInterrupt) as error:  # these would end the loop
            raise _raised(error) from None

    with _loop_lock:
        future = asyncio.run_coroutine_threadsafe(run(), _event_loop(os.getpid()))
    try:
        if wait([future], timeout).not_done:
            raise _timed_out(timeout or 0)
        return future.result()
    finally:
        future.cancel()


@cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """One loop for the process, since a client's connections belong to the loop that made them."""
    import asyncio

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="gatherless-scorer", daemon=True).start()
    return loop


def _as_answer(value: Any) -> Answer:
    if not isinstance(value, Mapping):
        if value is None or isinstance(value, str):
            raise BadAnswer(f"returned {_quoted(value)}. {_RETURN}")
        return _as_cell(value, "")
    cells = dict(_cells_of(value, ""))
    if not cells:
        raise BadAnswer(f"returned an empty dict. {_RETURN}")
    if sum(len(f"{name}{cell}") for name, cell in cells.items()) > _MAX_CHARACTERS:
        raise BadAnswer(f"returned over {_MAX_CHARACTERS:,} characters. Return less text.")
    return cells


def _cells_of(values: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Cell]]:
    for key, value in values.items():
        if not isinstance(key, str) or not key:
            raise BadAnswer(f"returned the key {_quoted(key)}. A column's name is a string.")
        name = _storable(f"{prefix}{key}")
        if isinstance(value, Mapping):
            yield from _cells_of(value, f"{name}/")
        else:
            yield name, _as_cell(value, f" as {name!r}")


def _as_cell(value: Any, where: str) -> Cell:
    if getattr(value, "ndim", None) == 0:  # NumPy's and torch's numbers
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return _storable(value)
    if isinstance(value, Integral) and abs(int(value)) < 2**63:
        return int(value)
    if isinstance(value, Real) and not math.isinf(value):
        return None if math.isnan(value) else float(value)
    raise BadAnswer(f"returned {_quoted(value)}{where}. {_RETURN}")


def _quoted(value: Any) -> str:
    return without_secrets(repr(value))[:80]


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()


class Slots:
    """Limits concurrent scorer calls, sharing them fairly among evaluations."""

    def __init__(self, count: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._count, self._clock = count, clock
        self._lock = threading.Lock()
        self._waiting: dict[Hashable, None] = {}
        self._held: dict[object, tuple[Hashable, float]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Slots, (self._count,)

    def take(self, owner: Hashable) -> object | None:
        """Returns a slot, or None after keeping the owner's place in the queue."""
        with self._lock:
            now, held = self._clock(), self._held.values()
            self._waiting.setdefault(owner)
            is_due = len(held) < self._count and next(iter(self._waiting)) == owner
            if not is_due and not (
                len(held) >= self._count
                and all(who != owner and now - since > STUCK_SECONDS for who, since in held)
            ):
                return None
            del self._waiting[owner]
            self._held[slot := object()] = owner, now
            return slot

    def give_back(self, slot: object) -> None:
        with self._lock:
            del self._held[slot]

    def stop_waiting(self, owner: Hashable) -> None:
        with self._lock:
            self._waiting.pop(owner, None)

    def leave(self, owner: Hashable) -> None:
        """Gives up the owner's place and all its slots."""
        with self._lock:
            self._waiting.pop(owner, None)
            self._held = {slot: held for slot, held in self._held.items() if held[0] != owner}
