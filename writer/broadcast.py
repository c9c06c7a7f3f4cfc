"""Gives every rank the result that rank 0 read, so that no rank stops or saves alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from writer.errors import EvaluationFailed, GatherlessError

T = TypeVar("T")


def from_rank_zero(
    read: Callable[[], T], broadcast: Callable[[Any], Any], *, prefer_own_error: bool = False
) -> T:
    """Calls `read` on this rank, then returns what it returned on rank 0, or raises what it raised.

    `broadcast` is the framework's collective, which returns rank 0's argument on every rank. It is
    reached even if `read` fails, so that no rank is left waiting. An error that is not one of
    Gatherless's own may not pickle, and is sent as `EvaluationFailed`. With `prefer_own_error`, a
    rank on which `read` failed raises that error, unchanged.
    """
    outcome: T | GatherlessError
    own_error: Exception | None = None
    try:
        outcome = read()
    except GatherlessError as error:
        outcome = own_error = error
    except Exception as error:
        outcome = EvaluationFailed(f"Rank 0 could not read the result: {error!r}")
        own_error = error
    received: T | GatherlessError = broadcast(outcome)
    if own_error is not None and prefer_own_error:
        raise own_error
    if isinstance(received, GatherlessError):
        raise received
    return received
