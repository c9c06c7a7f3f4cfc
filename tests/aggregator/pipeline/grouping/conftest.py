import pytest

from tests.support.evaluations import patches


@pytest.fixture
def frame():
    return patches()
