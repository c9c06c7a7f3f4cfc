"""Calls the `aggregator` command in this process, which saves starting Python."""

import io
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from unittest import mock

from typer.main import get_command

_INSTALLED = (sys.prefix, sys.base_prefix, Path(__file__).parents[2])
_built_once = cache(get_command)  # building the commands takes longer than most calls do


def call_main(arguments, cwd=None):
    """Returns what `subprocess.run` would. An exception that would be a traceback is raised."""
    from aggregator.cli import main

    command = ["aggregator", *map(str, arguments)]
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in "12")
    with ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(cwd or ".")
        for number in (signal.SIGTERM, signal.SIGINT):
            stack.callback(signal.signal, number, signal.getsignal(number))
        stack.enter_context(mock.patch.dict(os.environ))
        stack.enter_context(
            mock.patch.multiple(sys, argv=command, path=_path(), excepthook=sys.excepthook)
        )
        stack.enter_context(mock.patch("typer.main.get_command", _built_once))
        stack.enter_context(_forgetting_users_modules())
        stack.enter_context(redirect_stdout(stdout))
        stack.enter_context(redirect_stderr(stderr))
        status = 0
        try:
            main()
        except SystemExit as end:
            status = end.code or 0
    printed = (stream.buffer.getvalue().decode() for stream in (stdout, stderr))
    return subprocess.CompletedProcess(command, status, *printed)


def _path():
    """The installed command does not have the current folder on its path."""
    return [entry for entry in sys.path if entry not in ("", ".")]


@contextmanager
def _forgetting_users_modules():
    """The next call must import a user's metric afresh. Libraries stay, as many load only once."""
    before, finders = set(sys.modules), set(sys.path_importer_cache)
    try:
        yield
    finally:
        for name in set(sys.modules) - before:
            found = getattr(sys.modules[name], "__dict__", {})
            places = [found["__file__"]] if found.get("__file__") else found.get("__path__", ())
            if any(map(_is_a_users, places)):
                del sys.modules[name]
        for folder in set(sys.path_importer_cache) - finders:
            del sys.path_importer_cache[folder]


def _is_a_users(place):
    return os.path.isabs(place) and not any(map(Path(place).is_relative_to, _INSTALLED))
