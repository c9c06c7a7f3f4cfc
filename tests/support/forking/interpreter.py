"""Makes a fork of the server into what `python ARGUMENTS` would be."""

import builtins
import fcntl
import io
import os
import runpy
import sys
import tempfile
from importlib.machinery import SourceFileLoader
from types import ModuleType


def _python_path(environment):
    entries = environment.get("PYTHONPATH")
    return entries.split(os.pathsep) if entries else []


_INSTALLED = sys.path[1 + len(set(map(os.path.abspath, _python_path(os.environ)))) :]


def can_become(request):
    hooks = [os.path.join(path, "sitecustomize.py") for path in _python_path(request.environment)]
    return os.path.isdir(request.folder) and not any(map(os.path.exists, hooks))


def become(request, descriptors):
    above = max(*request.descriptors, *descriptors) + 1
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, above) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(moved, request.descriptors, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(request.folder)
    os.environ.clear()
    os.environ.update(request.environment)
    tempfile.tempdir = None
    # An editable install is on the path too, unless the server's PYTHONPATH already named it.
    sys.path[:] = dict.fromkeys([*map(os.path.abspath, _python_path(os.environ)), *_INSTALLED])
    sys.path_importer_cache.clear()
    _open_streams(request.arguments[0] == "-u" or bool(os.environ.get("PYTHONUNBUFFERED")))


def _open_streams(is_unbuffered):
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old, is_direct = getattr(sys, name), is_unbuffered and number > 0
        file = open(number, "wb" if number else "rb", 0 if is_direct else -1, closefd=False)  # noqa: SIM115
        by_line = not is_direct and (name == "stderr" or file.isatty())
        new = io.TextIOWrapper(file, old.encoding, old.errors, "\n", by_line, is_direct)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def run(arguments):
    sys.orig_argv = [sys.executable, *arguments]
    first, *rest = arguments[arguments[0] == "-u" :]
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__builtins__ = builtins
    sys.argv = [first, *rest[first in ("-c", "-m") :]]
    if first == "-m":
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        sys.path.insert(0, "")
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        main.__file__ = os.path.abspath(first)
        main.__loader__ = SourceFileLoader("__main__", main.__file__)
        sys.path.insert(0, os.path.dirname(os.path.realpath(first)))
        exec(compile(main.__loader__.get_data(first), main.__file__, "exec"), vars(main))
