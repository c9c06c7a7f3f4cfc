"""Commits what was logged when SIGTERM comes, beside the handler that Lightning has for it.

That handler does not stop `predict`, and on several ranks it begins a collective that may never
end. Nor does it run while a step waits in one. So a thread hears of the signal, through a socket.
"""

from __future__ import annotations

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from writer.errors import WriteError

_SECONDS_BETWEEN_SAVES = 1.0
_STOP = 0  # no signal has this number


@contextmanager
def saving_on_sigterm(save: Callable[[], None]) -> Iterator[None]:
    """Calls `save` at SIGTERM, and then again and again, since SIGKILL may follow at any time."""
    if threading.current_thread() is not threading.main_thread():  # Lightning has no handler there
        yield
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    threading.Thread(target=_listen, args=(reader, save), daemon=True).start()
    with writer:
        theirs = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        if theirs != -1:  # an event loop's
            signal.set_wakeup_fd(theirs)
        try:
            yield
        finally:
            signal.set_wakeup_fd(theirs)
            writer.send(bytes([_STOP]))  # a loader's workers may keep the socket open


def _listen(reader: socket.socket, save: Callable[[], None]) -> None:
    with reader:
        while True:
            with suppress(TimeoutError):
                if _STOP in (numbers := reader.recv(64)) or not numbers:
                    return
                if signal.SIGTERM in numbers:
                    reader.settimeout(_SECONDS_BETWEEN_SAVES)
            if reader.gettimeout() == _SECONDS_BETWEEN_SAVES:
                with suppress(WriteError):  # the next `log` reports it
                    save()
