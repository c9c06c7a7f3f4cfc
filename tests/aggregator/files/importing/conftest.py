import pytest

from aggregator.files.importing import chunk, repeats


@pytest.fixture(autouse=True)
def _in_small_parts(monkeypatch, request):
    if "data" not in request.fixturenames:
        monkeypatch.setattr(chunk, "BATCH_ROWS", 2)
        monkeypatch.setattr(chunk, "CHUNK_ROWS", 2)
        monkeypatch.setattr(repeats, "_PART_BYTES", 40)
