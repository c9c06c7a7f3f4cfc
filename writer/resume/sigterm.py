"""Lets workers commit what they have logged when SIGTERM comes.

A handler in Python would not do. Only the main thread may install one, it does not run while that
thread waits in a collective, and a forked child would inherit it. So where the program has no
handler, ours is the C library's `sigignore`, which turns the signal's action into "ignore", and a
thread looks for that change. Where it has one, `beside_handler` hears the signal through a socket.
A C call that holds the GIL delays both the commit and the exit.
"""

from __future__ import annotations

import ctypes
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

# Kubernetes and Slurm leave 30 s between SIGTERM and SIGKILL.
GRACE_SECONDS = 20.0
_LOOK_SECONDS, _SECONDS_BETWEEN_SAVES = 0.1, 1.0
_STOP = 0  # no signal has this number

# Unlike `signal.getsignal`, these also know of a handler that was installed from C.
_get_action = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_action = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t)(
    ("PyOS_setsig", ctypes.pythonapi)
)
_OURS = ctypes.cast(ctypes.CDLL(None).sigignore, ctypes.c_void_p).value

_savers: list[Callable[[], None]] = []
_lock = threading.RLock()  # re-entrant, since a signal handler may close a Writer
_is_armed = _is_ending = False
_listener: threading.Thread | None = None


def on_sigterm(save: Callable[[], None]) -> None:
    """Registers `save`, to be called before SIGTERM ends the process. `forget` undoes that."""
    global _listener
    with _lock:
        _savers.append(save)
        if _listener is None:
            _listener = threading.Thread(target=_listen, name="gatherless-sigterm", daemon=True)
            _listener.start()
        _arm()


def forget(save: Callable[[], None]) -> None:
    """Unregisters `save`. After SIGTERM it blocks, so that the signal ends the process."""
    while _has_come():
        time.sleep(_LOOK_SECONDS)
    with _lock:
        with suppress(ValueError):
            _savers.remove(save)
        if not _savers:
            _disarm()


def wait_if_ending() -> None:
    """Keeps `log` from returning once it is too late for its rows to be saved."""
    while _is_ending:
        time.sleep(_LOOK_SECONDS)


@contextmanager
def beside_handler() -> Iterator[None]:
    """Saves at SIGTERM, and then again and again, since SIGKILL may follow at any time."""
    if threading.current_thread() is not threading.main_thread():  # no handler is set there
        yield
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    threading.Thread(target=_listen_to, args=(reader,), daemon=True).start()
    with writer:
        theirs = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        if theirs != -1:  # an event loop's
            signal.set_wakeup_fd(theirs)
        try:
            yield
        finally:
            signal.set_wakeup_fd(theirs)
            writer.send(bytes([_STOP]))  # a loader's workers may keep the socket open


def _listen_to(reader: socket.socket) -> None:
    with reader:
        while True:
            with suppress(TimeoutError):
                if _STOP in (numbers := reader.recv(64)) or not numbers:
                    return
                if signal.SIGTERM in numbers:
                    reader.settimeout(_SECONDS_BETWEEN_SAVES)
            if reader.gettimeout() == _SECONDS_BETWEEN_SAVES:
                _save_all()


def _save_all() -> None:
    for save in list(_savers):
        with suppress(Exception):  # the next `log` reports it
            save()


def _has_come() -> bool:
    is_ignored = _is_armed and _get_action(signal.SIGTERM) == signal.SIG_IGN
    return is_ignored and signal.getsignal(signal.SIGTERM) is not signal.SIG_IGN


def _arm() -> None:
    global _is_armed
    if _get_action(signal.SIGTERM) == signal.SIG_DFL:
        _is_armed = True
        if (theirs := _set_action(signal.SIGTERM, _OURS)) != signal.SIG_DFL:  # just installed
            _set_action(signal.SIGTERM, theirs)


def _disarm() -> None:
    """Puts the default action back, and takes it if the signal has come."""
    global _is_armed
    if _get_action(signal.SIGTERM) == _OURS or _has_come():
        has_come = _set_action(signal.SIGTERM, signal.SIG_DFL) == signal.SIG_IGN
        if has_come:
            os.kill(os.getpid(), signal.SIGTERM)
    _is_armed = False


def _listen() -> None:
    global _listener
    while True:
        time.sleep(_LOOK_SECONDS)
        if _has_come():
            _save_and_end()
        with _lock:
            if not _savers:
                _listener = None
                return _disarm()
            _arm()  # the program may have had a handler of its own for a while


def _save_and_end() -> None:
    global _is_ending
    _is_ending = True
    with suppress(RuntimeError):  # no thread can start while Python exits
        (thread := threading.Thread(target=_save_all, daemon=True)).start()
        thread.join(GRACE_SECONDS)  # storage may hang
    _disarm()
    _is_ending = False  # process 1 of a container lives on, as it would have without us


def _reset_after_fork() -> None:
    global _lock, _listener, _is_ending
    _lock, _listener, _is_ending = threading.RLock(), None, False
    _savers.clear()
    _disarm()


os.register_at_fork(after_in_child=_reset_after_fork)
