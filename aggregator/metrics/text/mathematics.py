"""Compares mathematical answers with math-verify.

Its time limits are signals, which only a main thread gets, so it runs in child processes.
"""

from __future__ import annotations

import atexit
import os
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from itertools import product
from typing import Any

from aggregator.metrics.definition import Raised
from aggregator.process_pool import ProcessPool, TaskLost

# For code that a signal cannot interrupt. The library's own limit is 5 s a step.
_SECONDS_A_TEXT = 60
_DELIMITED_OR_PROSE = re.compile(r"[$#\n]|: |\\boxed|(?<!\\)\\[(\[]|(?<![\\{\w])[A-Za-z]{2,} +\S")


def number_answers(texts: Sequence[str], *, slow_is_wrong: bool) -> list[int | None]:
    """Gives each text the position of the first with an equal answer, or None if it has none.

    Raises `Raised` if the library runs out of time, since a less busy machine may not.
    """
    seconds = _SECONDS_A_TEXT * len(texts)
    try:
        return list(_pool(os.getpid()).run(_number, texts, slow_is_wrong, seconds=seconds))
    except (TaskLost, ImportError) as error:
        raise Raised(f"math-verify failed: {error}.") from None


@cache
def _pool(owner: int) -> ProcessPool:
    """One pool for each process, since a fork cannot use its parent's."""
    pool = ProcessPool(partial(import_module, "math_verify"))
    atexit.register(lambda: pool.close() if os.getpid() == owner else None)
    return pool


def _number(library: Any, texts: Sequence[str], slow_is_wrong: bool) -> list[int | None]:
    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments, raise_on_error=True)
        except library.errors.TimeoutException:  # it is no `Exception`
            if slow_is_wrong:
                return None
            raise Raised(
                f"math-verify ran out of time on the text that ends in {text[-80:]!r}, so it is "
                "not known whether that is right. To count such answers as wrong, give the metric "
                "the option timeout=wrong."
            ) from None
        except Exception:  # the library's own rule: what it cannot read is no answer
            return None

    def are_equal(first: list[Any], second: list[Any]) -> bool:
        # Each has a formula and its text, and an error in one pair must not hide the others.
        return any(call(library.verify, *pair) for pair in product(first, second))

    distinct: dict[int, Any] = {}
    numbers: list[int | None] = []
    for at, text in enumerate(texts):
        # The library reads LaTeX only between delimiters, and would take 2\sqrt{3} for 2.
        is_bare = not _DELIMITED_OR_PROSE.search(text.strip())
        if answer := call(library.parse, f"${text.strip().rstrip('.')}$" if is_bare else text):
            equal = (first for first, one in distinct.items() if are_equal(one, answer))
            distinct.setdefault(number := next(equal, at), answer)
        numbers.append(number if answer else None)
    return numbers
