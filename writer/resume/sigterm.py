"""Lets workers commit what they have logged when SIGTERM comes, if the program does not handle it.

Python runs a handler only between the main thread's instructions, and that thread may be waiting in
a collective that will never end. So a thread hears of the signal too, through the wake-up socket.
"""

from __future__ import annotations

import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

# Kubernetes and Slurm leave 30 s between SIGTERM and SIGKILL.
GRACE_SECONDS = 20.0

_savers: list[Callable[[], None]] = []
_pipe: list[int] = []
_has_wakeup = False


def on_sigterm(save: Callable[[], None]) -> None:
    """Has `save` called before SIGTERM ends the process, until `forget`."""
    global _has_wakeup
    _savers.append(save)
    if _is_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _save_and_end)
        if not _pipe:
            _pipe.extend(os.pipe())
            os.set_blocking(_pipe[1], False)
            threading.Thread(
                target=_listen, args=[_pipe[0]], name="gatherless-sigterm", daemon=True
            ).start()
        theirs = signal.set_wakeup_fd(_pipe[1], warn_on_full_buffer=False)
        _has_wakeup = theirs in (-1, _pipe[1])
        if not _has_wakeup:  # an event loop's
            signal.set_wakeup_fd(theirs)


def forget(save: Callable[[], None]) -> None:
    with suppress(ValueError):
        _savers.remove(save)
    if not _savers and _is_main_thread():
        _restore()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _restore() -> None:
    global _has_wakeup
    if signal.getsignal(signal.SIGTERM) is _save_and_end:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if _has_wakeup and (theirs := signal.set_wakeup_fd(-1)) != _pipe[1]:
        signal.set_wakeup_fd(theirs)
    _has_wakeup = False


def _listen(pipe: int) -> None:
    while numbers := os.read(pipe, 64):
        if signal.SIGTERM in numbers and signal.getsignal(signal.SIGTERM) is _save_and_end:
            _save_and_end(signal.SIGTERM, None)


def _save_and_end(*_: object) -> None:
    def save_all() -> None:
        for save in list(_savers):
            with suppress(Exception):
                save()

    # In a thread, since storage may hang.
    (thread := threading.Thread(target=save_all, daemon=True)).start()
    deadline = time.monotonic() + GRACE_SECONDS
    while thread.is_alive() and time.monotonic() < deadline:
        time.sleep(0.005)
    # A handler that the program has put over ours, and that calls ours, decides for itself.
    if signal.getsignal(signal.SIGTERM) is _save_and_end:
        ctypes.CDLL(None).signal(signal.SIGTERM, None)  # only the main thread may ask Python to
        os.kill(os.getpid(), signal.SIGTERM)


def _reset_after_fork() -> None:
    """A signal to a child, such as a DataLoader worker, must not pass for one to its parent."""
    _savers.clear()
    _restore()
    while _pipe:
        os.close(_pipe.pop())


os.register_at_fork(after_in_child=_reset_after_fork)
