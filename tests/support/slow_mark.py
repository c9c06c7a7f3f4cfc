"""A pytest plugin that gives the `slow` mark to sweeps, and requires it where a program starts.

It counts what the tests and the product start with `subprocess`. Forks are cheap, and what a
library starts for itself is not the test's choice.
"""

import sys

import pytest

from tests.support.forking.client import starter

_unmarked = False


def _refuse_programs(event, arguments):
    if event == "subprocess.Popen" and _unmarked and starter() in ("tests", "writer", "aggregator"):
        pytest.fail(f"This test starts {arguments[0]}, so it needs @pytest.mark.slow.")


def pytest_configure():
    sys.addaudithook(_refuse_programs)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    swept = set()
    for item in items:
        if item.get_closest_marker("sweep") and not item.get_closest_marker("slow"):
            if item.function in swept:
                item.add_marker(pytest.mark.slow)
            swept.add(item.function)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    global _unmarked
    _unmarked = not item.get_closest_marker("slow")
    try:
        return (yield)
    finally:
        _unmarked = False


def some_quick(cases, quick):
    """Parameters for a test with many costly cases: all but those in `quick` are marked slow."""
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
