"""A pytest plugin that forks the programs of every test without the `fresh` mark."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.forking import client

# Neither macOS's libraries nor CUDA survive a fork.
CAN_FORK = sys.platform == "linux" and not Path("/dev/nvidiactl").exists()
_ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1"}  # before any test changes it
# `libraries` comes first, so that its exit handler is the last to run.
_SERVE = "from tests.support.forking import libraries, server; server.main()"


class _Server:
    """Started when it is first needed, so that tests which start no program do not pay for it."""

    def __init__(self):
        self.is_wanted = False
        self._address = None
        self._lock = threading.Lock()
        self._running = ExitStack()

    def address(self):
        if not self.is_wanted:
            return None
        with self._lock:
            self._address = self._address or self._start()
        return self._address

    def _start(self):
        folder = self._running.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address := f"{folder}/forks")
            listener.listen(64)
            process = subprocess.Popen(
                [sys.executable, "-c", _SERVE, str(listener.fileno())],
                cwd=Path(__file__).parents[3],
                env=_ENVIRONMENT,
                stdin=subprocess.PIPE,  # it ends when this does
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        self._running.enter_context(process)
        self._running.callback(process.kill)
        return address

    def stop(self):
        self._running.close()


_server = _Server()


def pytest_addoption(parser):
    parser.addoption("--fresh", action="store_true", help="start every program without forking")


def pytest_configure(config):
    if CAN_FORK and not config.getoption("--fresh"):
        client.install(_server.address)
        config.add_cleanup(_server.stop)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    _server.is_wanted = not item.get_closest_marker("fresh")
