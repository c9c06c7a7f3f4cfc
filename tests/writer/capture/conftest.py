"""Fixtures for the tests of capture."""

import pytest
import torch

from tests.support.devices import NEEDS_CUDA, StandIn


@pytest.fixture
def gpu(monkeypatch):
    return StandIn(monkeypatch)


@pytest.fixture(params=["cpu", "late", pytest.param("cuda", marks=NEEDS_CUDA)])
def put(request):
    """Makes a tensor on the device under test."""
    if request.param == "late":
        gpu = request.getfixturevalue("gpu")
        yield gpu.put
        assert gpu.caller_waits == 0
    else:
        yield lambda values, **options: torch.tensor(values, device=request.param, **options)
