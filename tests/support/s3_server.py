"""A real S3 server, SeaweedFS, on loopback."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import pytest

from tests.support.processes import eventually, run, started

SERVICES = ("master", "volume", "filer", "s3")
KEYS = {"accessKey": "gatherless", "secretKey": "for-tests-only"}


def free_ports(count):
    """Below the range that the kernel hands out, so that none is taken during a restart."""
    ports = set()
    while len(ports) < count:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", random.SystemRandom().randrange(20000, 30000)))
            ports.add(probe.getsockname()[1])
    return sorted(ports)


class S3Server:
    def __init__(self, folder):
        self._folder, self._running = folder, ExitStack()
        names = [f"{service}.port{kind}" for service in SERVICES for kind in ("", ".grpc")]
        self._ports = dict(zip(names, free_ports(len(names)), strict=True))
        user = {
            "name": "tests",
            "credentials": [KEYS],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        # With keys and an endpoint given, the client asks no other host for anything.
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": KEYS["accessKey"],
            "AWS_SECRET_ACCESS_KEY": KEYS["secretKey"],
            "AWS_REGION": "us-east-1",
        }

    def start(self):
        command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += [f"-dir={self._folder}", f"-s3.config={self._folder / 's3.json'}"]
        command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-volume.preStopSeconds=0"]
        command += ["-master.volumeSizeLimitMB=256", "-volume.max=30", "-master.electionTimeout=1s"]
        command += [f"-{name}={port}" for name, port in self._ports.items()]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = self._running.enter_context(started(command, cwd=self._folder, **quiet))
        eventually(self._listens)

    def create_bucket(self, name):
        master = f"127.0.0.1:{self._ports['master.port']}.{self._ports['master.port.grpc']}"
        (commands := self._folder / "commands").write_text(f"s3.bucket.create -name {name}\n")
        with commands.open() as stdin:
            run(["weed", "shell", f"-master={master}"], stdin=stdin, cwd=self._folder)

    @contextmanager
    def paused(self):
        """It accepts connections, and answers nothing."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            os.waitpid(self._process.pid, os.WUNTRACED)
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._running.close()

    def _listens(self):
        assert self._process.poll() is None, "the S3 server exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._ports["s3.port"])) == 0


def use_only(environment, monkeypatch):
    """Replaces the machine's own cloud settings, so that no client looks for an identity."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_"))]:
        monkeypatch.delenv(name)
    nowhere = dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
    for name, value in {**nowhere, "AWS_EC2_METADATA_DISABLED": "true", **environment}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def server(tmp_path, monkeypatch):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's `weed` is not on PATH")
    (tmp_path / "server").mkdir()
    server = S3Server(tmp_path / "server")
    use_only(server.environment, monkeypatch)
    server.start()
    try:
        server.create_bucket("evals")
        yield server
    finally:
        server.kill()
