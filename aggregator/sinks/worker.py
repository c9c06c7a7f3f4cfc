"""Runs a sink in a process of its own, which can be killed whatever its library is doing."""

from __future__ import annotations

import os
import pickle
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

from aggregator.sinks.base import Delivery, Sink

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class Worker:
    """The process that runs one sink, as `watch` sees it."""

    def __init__(self, sink: Sink) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C must leave it time for what is pending
        )
        self.alive = True
        with suppress(OSError):  # `send` reports that
            self._write_request(sink)

    def send(self, deliveries: Sequence[Delivery], seconds: float) -> str | None:
        """Has the sink send these results. Returns None if they were delivered, or else why not."""
        answers = self._process.stdout
        assert answers is not None
        try:
            self._write_request(deliveries)
            if select.select([answers], [], [], seconds)[0]:
                failure: str | None = pickle.load(answers)
                return failure
            failure = f"it did not finish in {seconds:g} s"
        except (OSError, EOFError):
            failure = "its process ended"
        self.kill()
        return failure

    def kill(self) -> None:
        """Ends the process, and whatever it started."""
        if self.alive:
            self.alive = False
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        """Ends the process, after giving an idle one time to tidy up after its library."""
        with suppress(OSError, subprocess.TimeoutExpired):
            self._process.communicate(timeout=2)
        self.kill()

    def _write_request(self, message: object) -> None:
        assert self._process.stdin is not None
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()


def serve() -> None:
    # Libraries and commands get neither pipe, and cannot print among the results.
    requests, answers = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    with suppress(EOFError, BrokenPipeError):
        sink: Sink = pickle.load(requests)
        with suppress(Exception):  # `send` will meet the same failure, and report it
            sink.prepare()
        while True:
            pickle.dump(_failure_of(sink, pickle.load(requests)), answers)
            answers.flush()


def _failure_of(sink: Sink, deliveries: Sequence[Delivery]) -> str | None:
    try:
        sink.send(deliveries)
    except Exception as error:
        return str(error) or type(error).__name__
    return None


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        threading.Event().wait(1)
    os.killpg(0, signal.SIGKILL)
