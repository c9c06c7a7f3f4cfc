import pytest

from writer.libraries import versions


@pytest.fixture
def unwarned(monkeypatch):
    monkeypatch.setattr(versions, "_warned", set())
