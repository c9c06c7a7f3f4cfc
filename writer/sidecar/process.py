"""`Writer(aggregate=True)`: the job starts `aggregator watch` itself, once for each root."""

from __future__ import annotations

import atexit
import os
import socket
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from writer.commit.rank_files import abort_unclosed_writers
from writer.errors import SetupError
from writer.format.job_metrics import Message
from writer.format.result import Result
from writer.sidecar.metrics import JobMetrics
from writer.storage.folder import Folder

# The folder that holds both packages replaces the current one, where an aggregator.py may lie.
_PROGRAM = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv.pop(1)]; "
    "sys.argv[0] = 'aggregator'; from aggregator.cli import main; main()"
)


def aggregator_command(*arguments: str) -> list[str]:
    """The command that runs the `aggregator` installed beside this package."""
    return [sys.executable, "-c", _PROGRAM, str(Path(__file__).parents[2]), *arguments]


def _outliving_a_ray_worker(command: list[str]) -> list[str]:
    """Puts a shell between a Ray worker and `command`, which passes on its exit status.

    Ray ends a worker with no `atexit`, and kills its children but not theirs. The aggregator then
    finds its input closed, scores what is left and exits.
    """
    is_ray_worker = "RAY_RAYLET_PID" in os.environ
    return ["/bin/sh", "-c", '"$@"; exit $?', "sh", *command] if is_ray_worker else command


class Sidecar:
    """An `aggregator watch` process that this job started, and that ends with it."""

    def __init__(self, root: str, flags: Sequence[str]) -> None:
        self._arguments = ["watch", *flags, "--until-input-ends", "--", root]
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(None)  # whatever default the job has set
        with theirs:
            theirs.settimeout(None)
            self._process = subprocess.Popen(
                _outliving_a_ray_worker(aggregator_command(*self._arguments)),
                stdin=theirs.fileno(),
                start_new_session=True,  # interrupting a notebook's cell must not stop it
            )
        self._lock = threading.RLock()
        self._sender: threading.Thread | None = None
        self._replies = b""

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def expect(self, message: Message) -> None:
        """Tells the aggregator to stay until an attempt is scored, or plainly never will be.

        Objects may not fit in the socket's buffer, so a thread sends them.
        """
        with self._lock:
            self._read_replies()
            earlier = self._sender if self._sender and self._sender.is_alive() else None
            if message.objects or earlier:
                self._sender = threading.Thread(
                    target=self._send, args=(message, earlier), daemon=False
                )
                self._sender.start()
            else:
                self._send(message, None)

    def _send(self, message: Message, earlier: threading.Thread | None) -> None:
        if earlier:
            earlier.join()
        with suppress(OSError):  # `raise_if_stopped` reports that
            self._socket.sendall(msgspec.json.encode(message) + b"\n")

    def has_replied(self, reply: str) -> bool:
        with self._lock:
            self._read_replies()
            return reply.encode() in self._replies

    def _read_replies(self) -> None:
        with suppress(OSError):
            while received := self._socket.recv(1 << 16, socket.MSG_DONTWAIT):
                self._replies += received

    def raise_if_stopped(self) -> None:
        if not self.running:
            raise SetupError(self._explain_exit())

    def _explain_exit(self) -> str:
        return (
            f"The job's own aggregator exited with status {self._process.returncode}, and its "
            f"message is above. It was started as: aggregator {' '.join(self._arguments)}"
        )

    def close_input(self) -> None:
        self._socket.close()

    def finish(self) -> None:
        """Waits for the aggregator to write its last result and exit.

        A scheduler kills what a finished job leaves behind.
        """
        try:
            if self._sender:
                self._sender.join()
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
            if self._process.wait():
                warnings.warn(f"Evaluations may be unscored. {self._explain_exit()}", stacklevel=1)
        except KeyboardInterrupt:
            self._process.terminate()
        self.close_input()


_sidecars: dict[tuple[str, ...], Sidecar] = {}


class OwnAggregator:
    """What one Writer asks of the job's aggregator. With `flags` of None, there is none."""

    def __init__(self, attempt: Folder, flags: Sequence[str] | None, metrics: JobMetrics) -> None:
        self._attempt, self._flags, self.metrics = attempt, flags, metrics
        self._sidecar: Sidecar | None = None
        self._reply: str | None = None

    @property
    def is_due(self) -> bool:
        return self._flags is not None and self._sidecar is None

    @property
    def has_objects(self) -> bool:
        return self._flags is not None and bool(self.metrics.objects)

    def start(self, named: Iterable[str], *, with_reply: bool = False) -> None:
        """Asks the aggregator to score the attempt, with the objects that its files have `named`.

        One process serves every Writer of this root and these flags.
        """
        if self._flags is None:
            return
        root = self._attempt.parent.parent.parent.path
        if (key := (root, *self._flags)) not in _sidecars or not _sidecars[key].running:
            _sidecars[key] = Sidecar(root, self._flags)
        message = self.metrics.message(self._attempt.path, named, with_reply=with_reply)
        self._sidecar, self._reply = _sidecars[key], message.reply
        self._sidecar.expect(message)

    def give_up(self) -> None:
        """Lets the job exit without waiting for the attempt."""
        if self._sidecar:
            self._sidecar.expect(Message(self._attempt.path, is_given_up=True))

    def has_yet_to_add_to(self, result: Result) -> bool:
        """Tells whether another aggregator was first, so that `result` lacks our objects."""
        return bool(self.metrics.objects and result.left_to_job) and not result.cleaned

    def has_replied(self) -> bool:
        """Tells whether the objects that were handed over have been applied."""
        return self._sidecar is not None and (
            not self._reply or self._sidecar.has_replied(self._reply)
        )

    def raise_if_stopped(self) -> None:
        if self._sidecar:
            self._sidecar.raise_if_stopped()


@atexit.register
def _finish_all() -> None:
    if _sidecars:  # a Writer that was never closed would keep reporting, and be waited for
        abort_unclosed_writers()
    while _sidecars:
        _sidecars.popitem()[1].finish()


def _close_inherited_pipes() -> None:
    """Closes a forked child's copy of each aggregator's input.

    A DataLoader worker would otherwise hold the pipe open, and the aggregator with it.
    """
    while _sidecars:
        _sidecars.popitem()[1].close_input()


os.register_at_fork(after_in_child=_close_inherited_pipes)
