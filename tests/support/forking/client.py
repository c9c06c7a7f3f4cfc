"""Makes `subprocess` and `multiprocessing` ask the server for a Python program."""

import inspect
import os
import resource
import socket
import subprocess
import sys
from multiprocessing import util
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

_SCRIPTS = [str(Path(sys.executable).with_name(name)) for name in ("aggregator", "torchrun")]
# Ray, for one, needs its processes to be its own children.
_CALLERS = {"__main__", "aggregator", "benchmarks", "examples", "tests", "writer"}
_CALLERS |= {"lightning", "pytorch_lightning", "torch"}
_STREAMS = ("p2cread", "c2pwrite", "errwrite")
_PIPES = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
_supervisors = {}  # a connection for each forked program that has not been waited for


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
    execute, poll, spawn = popen._execute_child, popen._internal_poll, util.spawnv_passfds
    signature, wait4, waitpid = inspect.signature(execute), os.wait4, os.waitpid

    def _execute_child(self, *arguments):
        call = signature.bind(self, *arguments).arguments
        if starter() in _CALLERS and (request := _request_for(call)):
            sys.audit("subprocess.Popen", call["args"][0], call["args"], call["cwd"], call["env"])
            streams = [own if call[name] == -1 else call[name] for own, name in enumerate(_STREAMS)]
            if pid := _fork(find_server(), request, [*streams, *call["pass_fds"]]):
                self.pid, self._child_created = pid, True
                self._close_pipe_fds(*map(call.get, _PIPES))
                return
        execute(self, *arguments)

    def _internal_poll(self, *arguments, **options):
        if self.pid not in _supervisors:
            return poll(self, *arguments, **options)
        if self._waitpid_lock.acquire(False):
            try:
                if self.returncode is None and (ended := self._try_wait(os.WNOHANG))[0]:
                    self._handle_exitstatus(ended[1])
            finally:
                self._waitpid_lock.release()
        return self.returncode

    def spawnv_passfds(path, arguments, descriptors):
        kept = sorted(set(map(int, descriptors)) - {0, 1, 2})
        request = _request_for({"args": arguments, "pass_fds": kept})
        pid = request and _fork(find_server(), request, request.descriptors)
        return pid or spawn(path, arguments, descriptors)

    popen._execute_child, popen._internal_poll = _execute_child, _internal_poll
    util.spawnv_passfds = spawnv_passfds
    os.wait4 = lambda pid, flags: (_wait if pid in _supervisors else wait4)(pid, flags)
    os.waitpid = lambda pid, flags: (_wait if pid in _supervisors else waitpid)(pid, flags)[:2]
    os.register_at_fork(after_in_child=_supervisors.clear)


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
    environment = os.environ if call.get("env") is None else call["env"]
    return Request(
        arguments,
        {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()},
        os.path.abspath(call.get("cwd") or "."),
        [0, 1, 2, *call["pass_fds"]],
        0 if call.get("start_new_session") else os.getpgrp(),
        inherited(),
    )


def _fork(address, request, descriptors):
    """The program's pid, or None if the server cannot make what a new interpreter would be."""
    if not address:
        return None
    with socket.socket(socket.AF_UNIX) as channel:
        channel.settimeout(None)
        try:
            channel.connect(address)
        except PermissionError:  # the caller has become another user
            return None
        socket.send_fds(channel, [b"."], descriptors)
        supervisor = Connection(channel.detach())
    supervisor.send(request._asdict())
    if pid := supervisor.recv():
        _supervisors[pid] = supervisor
    return pid


def _wait(pid, flags):
    """What `os.wait4` would return to the program's parent."""
    if not _supervisors[pid].poll(0 if flags & os.WNOHANG else None):
        return 0, 0, None
    with _supervisors.pop(pid) as supervisor:
        supervisor.send(supervisor.recv())
        return supervisor.recv()
