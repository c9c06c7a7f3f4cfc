"""Runs tasks in child processes, so that a hang, a crash or a leak costs only that task.

Each process calls `load()` once, and then `task(loaded, *arguments)` for each task. The two sides
exchange pickles over a private pipe, so what a task returns or raises must be of classes that the
parent may import.
"""

from __future__ import annotations

import itertools
import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NamedTuple

from aggregator.parallel import Cancelled

SHARED_PROCESSES = 8
# A process leaks once it has grown by this much, and by half, since its first task of each kind.
LEAK_BYTES = 256 << 20
_PING_SECONDS, _EXIT_SECONDS, _POLL_SECONDS = 5.0, 2.0, 0.5
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _serve; _serve()"
# The number of a task that runs on the main thread. Those in threads are above it, and pings below.
_MAIN = 0
_numbers = itertools.count(1)


class TaskLost(Exception):
    """A task ran out of time, or its process ended. The message completes "It ..."."""


class TimedOut(TaskLost):
    """A task passed its time limit."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"did not finish in {seconds:g} s")


class Killed(TaskLost):
    """A scheduler or the kernel ended the process, so the task may not be at fault."""


class _SharedProcessLost(Exception):
    """The process ended with several tasks in it, and nothing says which was at fault."""


class _Question(NamedTuple):
    arguments: tuple[Any, ...]


class ProcessPool:
    """Starts processes as tasks need them, and replaces those that are lost or that leak."""

    def __init__(self, load: Callable[[], Any], load_seconds: float = math.inf) -> None:
        self.load, self._load_seconds = load, load_seconds
        self._lock = threading.Lock()
        self._processes: list[_Process] = []
        self._is_closed = False

    def start(self) -> None:
        """Lets a process load ahead of the first task."""
        with self._lock:
            self._processes.append(_Process(self.load))

    def run(
        self,
        task: Callable[..., Any],
        *arguments: Any,
        seconds: float = math.inf,
        may_share: bool = False,
        reply: Callable[..., Any] = lambda *question: None,
    ) -> Any:
        """Returns or raises what the task does. Raises `TaskLost`, or `Cancelled` once closed.

        The task has a process to itself, on whose main thread it may `ask_parent` for a `reply`.
        With `may_share` it is a thread in one of `SHARED_PROCESSES`. If that is lost with other
        tasks in it, each is run again alone.
        """
        is_alone = not may_share
        while True:
            process = self._borrow(is_alone=is_alone)
            try:
                if not _is_done(process.loaded, self._load_seconds):
                    raise TimedOut(self._load_seconds)
                if error := pickle.loads(process.loaded.result()):
                    raise error
                number = _MAIN if is_alone else next(_numbers)
                outcome = process.run(number, task, arguments, seconds, reply)
                break
            except BaseException as error:
                process.is_spent = True
                if self._is_closed:
                    raise Cancelled from None
                if not isinstance(error, _SharedProcessLost):
                    raise
                is_alone = True
            finally:
                self._give_back(process, SHARED_PROCESSES if may_share else math.inf)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        """Kills the processes that are at work, and tells the others to exit."""
        with self._lock:
            self._is_closed = True
            for process in self._processes:
                process.stop()

    def join(self) -> None:
        """Gives the processes of a closed pool a moment to tidy up."""
        for process in self._processes:
            process.wait_and_kill()

    def _borrow(self, *, is_alone: bool) -> _Process:
        with self._lock:
            if self._is_closed:
                raise Cancelled
            self._processes = [one for one in self._processes if one.tasks or not one.is_spent]
            usable = [one for one in self._processes if not (one.is_spent or one.is_reserved)]
            process = min(usable, key=lambda one: one.tasks, default=None)
            if not process or (process.tasks and (is_alone or len(usable) < SHARED_PROCESSES)):
                self._processes.append(process := _Process(self.load))
            process.tasks, process.is_reserved = process.tasks + 1, is_alone
            return process

    def _give_back(self, process: _Process, most: float) -> None:
        with self._lock:
            process.tasks, process.is_reserved = process.tasks - 1, False
            is_spare = sum(not one.is_spent for one in self._processes) > most
            if not process.tasks and (process.is_spent or is_spare):
                process.stop()


class _Process:
    """One child, which gets no new task once it `is_spent`.

    Threads move its messages, since a caller must see the time pass while a child is stuck.
    """

    def __init__(self, load: Callable[[], Any]) -> None:
        self.tasks, self.is_reserved, self.is_spent = 0, False, False
        self._connection, theirs = Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__ or subprocess.DEVNULL,  # it must not print among the results
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the parent's to act on
            )
        # The guard's input ends when we do, however we end. A thread in the child could not act
        # on that while a task holds the GIL.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", f"read _; kill -s KILL -- -{self._child.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._lock, self._outbox = threading.Lock(), queue.Queue[bytes]()
        self._pending: dict[int, Future[bytes]] = {}
        self._failure: Exception | None = None
        self._kinds: set[Callable[..., Any]] = set()
        self._most_bytes, self._is_killed = 0, False
        self.loaded = self._post(_MAIN, load)
        self._sender = threading.Thread(target=self._send, daemon=True)
        self._sender.start()
        threading.Thread(target=self._receive, daemon=True).start()

    def run(
        self,
        number: int,
        task: Callable[..., Any],
        arguments: tuple[Any, ...],
        seconds: float,
        reply: Callable[..., Any],
    ) -> Any:
        message, seconds_left = (number, task, arguments), seconds
        while True:
            future, began = self._post(number, message), time.monotonic()
            if not _is_done(future, seconds_left):
                self.is_spent = True
                if number != _MAIN:
                    self._require_response()
                if not future.done():
                    raise TimedOut(seconds)
            seconds_left -= time.monotonic() - began  # a reply's time is not the task's
            if not isinstance(outcome := pickle.loads(future.result()), _Question):
                self._check_for_leak(task)
                return outcome
            message = reply(*outcome.arguments)

    def stop(self) -> None:
        self.is_spent = True
        if self._pending:
            self._kill()
        self._outbox.put(b"")

    def wait_and_kill(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(_EXIT_SECONDS)
        self._kill()

    def _kill(self) -> None:
        """Ends the child, and whatever it started."""
        if not self._is_killed:
            self._is_killed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)

    @property
    def _is_shared(self) -> bool:
        return sum(number > _MAIN for number in list(self._pending)) > 1

    def _require_response(self) -> None:
        """Tells a late task from a process in which some task, perhaps another, holds the GIL."""
        number = -next(_numbers)
        if not _is_done(self._post(number, (number, id, ())), _PING_SECONDS) and self._is_shared:
            self._kill()
            raise _SharedProcessLost

    def _check_for_leak(self, task: Callable[..., Any]) -> None:
        with suppress(OSError):  # only Linux has the file
            pages = Path(f"/proc/{self._child.pid}/statm").read_text().split()[1]
            used = int(pages) * os.sysconf("SC_PAGE_SIZE")
            if task not in self._kinds:  # its first call may well load a model
                self._most_bytes = max(self._most_bytes, used + max(LEAK_BYTES, used // 2))
                self._kinds.add(task)
            if used > self._most_bytes:
                self.is_spent = True

    def _post(self, number: int, message: object) -> Future[bytes]:
        data, future = pickle.dumps(message, pickle.HIGHEST_PROTOCOL), Future[bytes]()
        with self._lock:
            if self._failure:
                future.set_exception(self._failure)
            else:
                self._pending[number] = future
                self._outbox.put(data)
        return future

    def _send(self) -> None:
        with suppress(OSError):
            for data in iter(self._outbox.get, b""):
                self._connection.send_bytes(data)
                del data  # it may be large, and the next may be long in coming
            self._connection.send_bytes(b"")
        self.wait_and_kill()

    def _receive(self) -> None:
        with suppress(EOFError, OSError):
            # A process that the child forked may keep the pipe open, so its death is looked for.
            while (has_data := self._connection.poll(_POLL_SECONDS)) or self._child.poll() is None:
                if has_data:
                    number, data = self._connection.recv()
                    self._pending.pop(number).set_result(data)
                    del data
        self.is_spent, is_shared = True, self._is_shared
        self._outbox.put(b"")
        self.wait_and_kill()  # an exiting interpreter closes the pipe before it has a status
        with self._lock:
            status = self._child.poll()
            self._failure = _SharedProcessLost() if is_shared else _explain_end(status)
            for future in self._pending.values():
                future.set_exception(self._failure)
        with self._guard:
            self._guard.kill()
        self._child.wait()
        self._sender.join()
        self._connection.close()


def _is_done(future: Future[bytes], seconds: float) -> bool:
    return bool(wait([future], min(seconds, threading.TIMEOUT_MAX)).done)


def _explain_end(status: int | None) -> TaskLost:
    if status is not None and status >= 0:
        return TaskLost(f"ended its process with status {status}")
    number = -status if status else signal.SIGKILL
    name = f"signal {number}"
    with suppress(ValueError):
        name = signal.Signals(number).name
    if number in (signal.SIGTERM, signal.SIGKILL):
        return Killed(f"was killed by {name}, perhaps for want of memory")
    return TaskLost(f"crashed with {name}")


# The rest runs in the child.
_parent: Connection
_sending = threading.Lock()


def ask_parent(*question: Any) -> Any:
    """Returns what the `reply` of `ProcessPool.run` gives for the question."""
    _tell_parent(_MAIN, _Question(question))
    return _parent.recv()


def _serve() -> None:
    global _parent
    _parent = Connection(int(sys.argv[1]))
    del sys.argv[1:]  # users' modules may parse their arguments on import
    os.set_inheritable(_parent.fileno(), False)
    # The empty message that says to exit is an `EOFError` too.
    with suppress(EOFError, ConnectionError):
        loaded = _outcome_of(_parent.recv())
        _tell_parent(_MAIN, loaded if isinstance(loaded, Exception) else None)
        while True:
            _begin(loaded, *_parent.recv())


def _begin(loaded: Any, number: int, task: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    def answer() -> None:
        _tell_parent(number, _outcome_of(task, loaded, *arguments))

    if number == _MAIN:
        answer()
    else:
        threading.Thread(target=answer, daemon=True).start()


def _outcome_of(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        return error


def _tell_parent(number: int, outcome: Any) -> None:
    data = pickle.dumps(outcome, pickle.HIGHEST_PROTOCOL)  # the task's own thread unpickles it
    with _sending:
        _parent.send((number, data))
