"""Forks a supervisor for each request, which forks the program and reports how it ended.

The supervisor stands in for the caller as the program's parent, so it ends when the caller does.
"""

import gc
import os
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from tests.support.forking import client, interpreter
from tests.support.forking.libraries import Libraries

# The interpreter, the linker or a library's C code reads these as it starts.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "TZ", "ARROW_", "MALLOC_", "OPENBLAS_")
_APPLIED_TO_A_FORK = {"PYTHONPATH", "PYTHONUNBUFFERED"}


def main():
    """Returns only in a fork, when its program has, so that Python exits in its usual way."""
    environment, inherited = dict(os.environ), client.inherited()
    listener = socket.socket(fileno=int(sys.argv[1]))
    address = listener.getsockname()
    del sys.path[0]
    gc.disable()
    libraries = Libraries()
    client.install(lambda: address)
    for name in [name for name in sys.modules if name.partition(".")[0] == "tests"]:
        libraries.keep(sys.modules.pop(name))
    gc.freeze()
    gc.enable()

    with listener:
        channel = _accept_in_a_fork(listener)
    _, descriptors, _, _ = socket.recv_fds(channel, 1, 64)
    caller = Connection(channel.detach())
    request = client.Request(**caller.recv())
    changed = {name for name, _ in environment.items() ^ request.environment.items()}
    if (
        request.inherited != inherited
        or changed & libraries.variables
        or any(name.startswith(_READ_AT_START) for name in changed - _APPLIED_TO_A_FORK)
        or not interpreter.can_become(request)
    ):
        caller.send(None)
        os._exit(0)
    if pid := os.fork():
        _supervise(pid, caller, descriptors)
    # All forks share the server's session, since only then can one join its caller's group.
    try:
        os.setpgid(0, request.group)
    except PermissionError:
        os.setpgid(0, 0)
    with caller:
        caller.send(os.getpid())
    interpreter.become(request, descriptors)
    libraries.reseed()
    interpreter.run(request.arguments)


def _accept_in_a_fork(listener):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which reaps the supervisors
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        channel, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return channel
        channel.close()
    os._exit(0)


def _supervise(pid, caller, descriptors):
    def report_the_end():
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)  # a zombie until the caller waits for it
        with suppress(OSError):
            caller.send("ended")

    for descriptor in descriptors:
        os.close(descriptor)
    threading.Thread(target=report_the_end).start()
    with suppress(EOFError, OSError):
        caller.recv()
        caller.send(os.wait4(pid, 0))
    os._exit(0)
