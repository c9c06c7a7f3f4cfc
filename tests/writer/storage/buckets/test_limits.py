"""How long requests wait, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from writer.storage.buckets import limits
from writer.storage.buckets.limits import OutageBudget, Silence, deadline


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(limits, "time", clock)
    return clock


def wait_out(clock, *silences, at_most=1000):
    """The seconds until one of them gives up."""
    began = clock.now
    while clock.now - began < at_most and not any(one.is_too_long() for one in silences):
        clock.now += 0.25
    return clock.now - began


def test_an_ordinary_request_waits_a_minute(clock):
    assert wait_out(clock, Silence(None)) == pytest.approx(60, abs=0.5)


def test_a_budget_is_shared_by_threads_and_spent_once(clock):
    budget = OutageBudget()
    assert wait_out(clock, *(Silence(budget) for _ in range(3))) == pytest.approx(25, abs=0.5)
    assert wait_out(clock, Silence(budget)) == 0


def test_long_outages_add_up_and_brief_ones_do_not(clock):
    budget = OutageBudget()
    for _ in range(100):
        assert wait_out(clock, Silence(budget), at_most=4) == 4
    assert wait_out(clock, Silence(budget), at_most=20) == 20
    assert wait_out(clock, Silence(budget)) == pytest.approx(10, abs=0.5)


@pytest.mark.parametrize(("seconds", "waited"), [(0, 2), (5, 5), (600, 600)])
def test_a_deadline_takes_the_place_of_the_other_limits(clock, seconds, waited):
    with deadline(seconds):
        assert wait_out(clock, Silence(OutageBudget())) == waited
        assert wait_out(clock, Silence(None)) == 0
    assert not Silence(None).is_too_long()


def test_a_stopped_process_does_not_blame_the_store(clock):
    silence = Silence(OutageBudget())
    clock.now += 3600
    assert not silence.is_too_long()
