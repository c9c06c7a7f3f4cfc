"""`az://` against Azurite, Azure's own emulator, on loopback."""

import base64
import hmac
import http.client
import shutil
import socket
import subprocess
from email.utils import formatdate

import numpy as np
import pytest

from tests.support.jobs import evaluate, share_out, write_ranks
from tests.support.processes import cli, eventually, json_lines, started, watching
from tests.support.s3_server import free_ports, use_only
from tests.writer.storage.buckets.resumed import check_resuming
from writer import SetupError, Writer
from writer.storage import object_store

ACCOUNT, KEY = "gatherless", b"for-tests-only"
RNG = np.random.default_rng(0)
COLUMNS = {"logits": RNG.normal(size=(101, 5)), "target": RNG.integers(5, size=101)}


def create_container(port, name):
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    lines = ["PUT", *[""] * 11, *(f"{header}:{value}" for header, value in headers.items())]
    signed = "\n".join([*lines, f"/{ACCOUNT}/{ACCOUNT}/{name}", "restype:container"])
    signature = base64.b64encode(hmac.digest(KEY, signed.encode(), "sha256")).decode()
    headers["Authorization"] = f"SharedKey {ACCOUNT}:{signature}"
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("PUT", f"/{ACCOUNT}/{name}?restype=container", headers=headers)
    assert connection.getresponse().status == 201
    connection.close()


@pytest.fixture
def azurite(tmp_path, monkeypatch):
    if not shutil.which("azurite-blob"):
        pytest.skip("Azurite's `azurite-blob` is not on PATH")
    (port,), key = free_ports(1), base64.b64encode(KEY).decode()
    environment = {
        "AZURE_STORAGE_ENDPOINT": f"http://127.0.0.1:{port}/{ACCOUNT}",
        "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
        "AZURE_STORAGE_ACCOUNT_KEY": key,
    }
    use_only(environment, monkeypatch)
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", port]
    command += ["--disableTelemetry", "--inMemoryPersistence", "--silent"]
    accounts = {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{key}"}
    with started(command, accounts, cwd=tmp_path, stdout=subprocess.DEVNULL) as process:

        def listens():
            assert process.poll() is None, process.stderr.read()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        eventually(listens)
        create_container(port, "evals")
        yield
        process.kill()


@pytest.mark.slow
def test_on_azurite(azurite, root, monkeypatch):
    """One test, because the server takes seconds to start."""
    local, url = evaluate(root, COLUMNS), "az://evals/run [é] 1"
    with watching(url) as daemon:
        writer, *_ = write_ranks(url, share_out(COLUMNS, np.arange(101), 3, 16), size=101)
        assert daemon.next()["metrics"] == local.metrics
        assert writer.result(120).to_pandas().equals(local.to_pandas())
    assert "brier" in json_lines(cli("run", "az://evals", "--json", "-m", "brier"))[0]["metrics"]
    with pytest.raises(SetupError, match="already claimed"):
        Writer(url, size=101, attempt=writer.attempt, rank=0, world_size=3)

    check_resuming("az://evals/resumed")

    monkeypatch.setattr(object_store, "_IN_MEMORY_BYTES", 256 << 10)  # so that it goes in blocks
    values = RNG.random((100, 1000))
    np.testing.assert_array_equal(evaluate("az://evals/large", {"x": values}).array("x"), values)
