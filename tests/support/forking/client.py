"""Makes `subprocess.Popen` ask the server for a Python program, and start anything else itself."""

import inspect
import os
import resource
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

_SCRIPTS = [str(Path(sys.executable).with_name(name)) for name in ("aggregator", "torchrun")]
# Ray and the benchmarks, for instance, need their processes to be their own children.
_CALLERS = {"__main__", "aggregator", "examples", "tests", "writer"}
_CALLERS |= {"lightning", "pytorch_lightning", "torch"}
_STREAMS = ("p2cread", "c2pwrite", "errwrite")
_PIPES = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")


class Request(NamedTuple):
    arguments: list[str]  # what follows `python`
    environment: dict[str, str]
    folder: str
    descriptors: list[int]  # their numbers in the program
    group: int  # 0 for one of its own
    inherited: tuple


def inherited():
    """What a child takes from its parent, and a fork would take from the server."""
    limits = (resource.RLIMIT_AS, resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE)
    return os.geteuid(), os.sched_getaffinity(0), *map(resource.getrlimit, limits)


def starter():
    """The package that called `subprocess`, for the caller's caller."""
    frame = sys._getframe(2)
    while frame.f_globals is vars(subprocess) or frame.f_globals is globals():
        frame = frame.f_back
    name = frame.f_globals.get("__name__", "")
    return name if name.startswith(__package__) else name.partition(".")[0]  # the server is no test


def install(find_server):
    """`find_server()` gives the server's address, or None where programs must start afresh."""
    popen = subprocess.Popen
    execute, poll, try_wait = popen._execute_child, popen._internal_poll, popen._try_wait
    signature = inspect.signature(execute)

    def _execute_child(self, *arguments):
        call = signature.bind(self, *arguments).arguments
        request = starter() in _CALLERS and _request_for(call)
        if not (request and _fork(self, request, call, find_server)):
            execute(self, *arguments)

    def _internal_poll(self, *arguments, **options):
        if self._supervisor is None:
            return poll(self, *arguments, **options)
        if self.returncode is None and self._waitpid_lock.acquire(False):
            try:
                if self.returncode is None and (ended := self._try_wait(os.WNOHANG))[0]:
                    self._handle_exitstatus(ended[1])
            finally:
                self._waitpid_lock.release()
        return self.returncode

    def _try_wait(self, flags):
        if self._supervisor is None:
            return try_wait(self, flags)
        if not self._supervisor.poll(0 if flags & os.WNOHANG else None):
            return 0, 0
        with self._supervisor:
            return self.pid, self._supervisor.recv()

    popen._supervisor = None
    popen._execute_child, popen._internal_poll = _execute_child, _internal_poll
    popen._try_wait = _try_wait


def _request_for(call):
    unusual = ("shell", "executable", "preexec_fn", "uid", "gid", "gids")
    if any(map(call.get, unusual)) or not isinstance(call["args"], list | tuple):
        return None
    program, *arguments = map(os.fsdecode, call["args"])
    if program in _SCRIPTS:
        arguments.insert(0, program)
    elif program != sys.executable:
        return None
    first = next((word for word in arguments if word != "-u"), "-")
    if first.startswith("-") and first not in ("-c", "-m"):
        return None
    environment = os.environ if call["env"] is None else call["env"]
    return Request(
        arguments,
        {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()},
        os.path.abspath(call["cwd"] or "."),
        [0, 1, 2, *call["pass_fds"]],
        0 if call["start_new_session"] else os.getpgrp(),
        inherited(),
    )


def _fork(process, request, call, find_server):
    """False if the server cannot make what a new interpreter would be."""
    sys.audit("subprocess.Popen", call["args"][0], call["args"], call["cwd"], call["env"])
    if not (address := find_server()):
        return False
    streams = [own if call[name] == -1 else call[name] for own, name in enumerate(_STREAMS)]
    with socket.socket(socket.AF_UNIX) as channel:
        channel.settimeout(None)
        try:
            channel.connect(address)
        except PermissionError:  # the caller has become another user
            return False
        socket.send_fds(channel, [b"."], [*streams, *call["pass_fds"]])
        supervisor = Connection(channel.detach())
    supervisor.send(request._asdict())
    if (pid := supervisor.recv()) is None:
        supervisor.close()
        return False
    process.pid, process._supervisor, process._child_created = pid, supervisor, True
    process._close_pipe_fds(*map(call.get, _PIPES))
    return True
