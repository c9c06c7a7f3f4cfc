import threading

import pytest

from tests.support.s3_server import use_only
from tests.writer.storage.buckets.faulty_s3 import FaultyS3


@pytest.fixture
def faulty(monkeypatch):
    with FaultyS3() as server:
        use_only(server.environment, monkeypatch)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
