"""Every rank gets rank 0's result or its error. The integrations' tests use real collectives."""

import pickle
import threading

import pytest

from writer import EvaluationFailed, ResultTimeout, WriteError
from writer.frameworks.broadcast import from_rank_zero


def outcomes(*reads, **options):
    """What each rank returns or raises, when its `read` returns or raises the given value."""
    sent, found = [], []

    def broadcast(value):
        sent.append(pickle.dumps(value))
        return pickle.loads(sent[0])

    for value in reads:

        def read(value=value):
            if isinstance(value, Exception):
                raise value
            return value

        try:
            found.append(from_rank_zero(read, broadcast, **options))
        except Exception as error:
            found.append(error)
    assert len(sent) == len(reads), "a rank did not reach the broadcast"
    return found


def test_every_rank_gets_the_value_of_rank_0():
    assert outcomes({"accuracy": 0.5}, {}) == [{"accuracy": 0.5}] * 2


@pytest.mark.parametrize("prefer_own_error", [False, True])
def test_every_rank_raises_the_error_of_rank_0(prefer_own_error):
    found = outcomes(ResultTimeout("late"), {}, prefer_own_error=prefer_own_error)
    assert [(type(error), str(error)) for error in found] == [(ResultTimeout, "late")] * 2


def test_an_error_that_cannot_be_pickled_still_reaches_every_rank():
    error = ValueError(threading.Lock())
    for found in outcomes(error, {}):
        assert isinstance(found, EvaluationFailed)
        assert str(found) == f"Rank 0 could not read the result: {error!r}"


def test_a_rank_can_prefer_its_own_error():
    first, second = ValueError("bug"), WriteError("disk full")
    found = outcomes(first, second, {}, prefer_own_error=True)
    assert found[:2] == [first, second]
    assert isinstance(found[2], EvaluationFailed)
    assert outcomes(1, second, prefer_own_error=True) == [1, second]
