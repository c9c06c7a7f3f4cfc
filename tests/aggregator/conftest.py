"""Fixtures for the aggregator's tests."""

import pytest

from tests.support.jobs import write_ranks
from tests.support.two_ranks import RANKS


@pytest.fixture
def attempt(root):
    """The folder of a committed attempt that nothing has scored yet."""
    write_ranks(root, RANKS, size=2)
    return root / "eval" / "0" / "a"
