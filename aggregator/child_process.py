"""Runs one of our functions in a process of its own, which can be killed whatever it is doing.

The two sides exchange pickles over private pipes.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _main; _main()"
# A process that it forked may keep the pipe open, so its death has to be looked for.
_CHECK_SECONDS = 0.5


class ChildProcess:
    """A process that calls `serve(connection)`. It ends with its parent."""

    def __init__(self, serve: Callable[[Connection], None]) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__ or subprocess.DEVNULL,  # it must not print among the results
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the parent's to act on
            )
        self._killed = False
        self.send(serve)

    @property
    def is_running(self) -> bool:
        return not self._killed and self._process.poll() is None

    def send(self, message: object) -> None:
        """Sends a message. If the process has ended, the next `receive` says so."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with suppress(OSError):
            self._connection.send_bytes(data)

    def receive(self, seconds: float) -> Any:
        """Waits for a message. Raises `TimeoutError`, or `EOFError` if the process has ended."""
        try:
            while not self._connection.poll(max(0, min(seconds, _CHECK_SECONDS))):
                if not self.is_running:
                    raise EOFError
                if (seconds := seconds - _CHECK_SECONDS) <= 0:
                    break
            else:
                return self._connection.recv()
        except OSError:
            raise EOFError from None
        raise TimeoutError

    def kill(self) -> None:
        """Ends the process, and whatever it started."""
        if not self._killed:
            self._killed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def wait(self, seconds: float) -> None:
        """Gives the process time to end by itself."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def close(self, seconds: float) -> int:
        """Gives the process time to end by itself, kills it, and returns its exit status."""
        self._connection.close()
        self.wait(seconds)
        self.kill()
        with suppress(subprocess.TimeoutExpired):  # it may be stuck in the kernel
            return self._process.wait(1)
        return -signal.SIGKILL


def _main() -> None:
    connection = Connection(int(sys.argv[1]))
    del sys.argv[1:]  # users' modules may parse their arguments on import
    os.set_inheritable(connection.fileno(), False)
    threading.Thread(target=_die_with_parent, args=(os.getppid(),), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        connection.recv()(connection)


def _die_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        threading.Event().wait(1)
    os.killpg(0, signal.SIGKILL)
