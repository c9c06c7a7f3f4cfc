"""Fixtures for the tests of capture."""

import pytest
import torch

from tests.support.devices import NEEDS_CUDA, Late, start_late_copy


@pytest.fixture(params=["cpu", "late", pytest.param("cuda", marks=NEEDS_CUDA)])
def put(request, monkeypatch):
    """Makes a tensor on the device under test."""
    if request.param == "late":
        monkeypatch.setattr("writer.capture.cuda.start_copy", start_late_copy)
        return lambda values, **options: torch.tensor(values, **options).as_subclass(Late)
    return lambda values, **options: torch.tensor(values, device=request.param, **options)
