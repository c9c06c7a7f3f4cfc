"""Imports the large libraries, and keeps each out of `sys.modules` until a program imports it.

Gatherless looks there to learn whether a job uses torch or pandas, and must get the true answer.
"""

import atexit
import builtins
import copy
import ctypes
import dis
import os
import sys
import weakref
from collections import defaultdict
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.machinery import PathFinder

# Lightning and torchmetrics read the rank as they are imported, so only what they import is here.
AHEAD = """
    numpy numpy.random pyarrow pyarrow.parquet msgspec cloudpickle typer rich.console pandas
    torch torch.distributed.run torch.distributed.fsdp torch._dynamo
    scipy.signal sklearn.datasets sklearn.metrics accelerate transformers.trainer
    starlette.applications uvicorn tensorboard.backend.event_processing.event_accumulator
""".split()  # noqa: SIM905
# The libraries read these too, but for nothing that a test depends on.
_HARMLESS = {"COLUMNS", "HOME", "LINES", "PATH", "TMPDIR", "WANDB_MODE", "XDG_CACHE_HOME"}
_imported_ahead = []


@atexit.register
def _hide_again():
    """Or Python would spend half a second on emptying torch's modules."""
    for name in _imported_ahead:
        sys.modules.pop(name, None)


def _package(name):
    return name.partition(".")[0]


def _asks_by_name(frame):
    """False for code that goes through the whole environment, as `dict(os.environ)` does."""
    operation = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return operation.startswith("BINARY_") and frame.f_code.co_name != "__iter__"


def _shorten_the_exit():
    """Skips the libraries' own tearing down, which takes longer than many a program.

    What a program sets up after the fork is still torn down, since the latest goes first.
    """
    for finalizer in weakref.finalize._registry:
        finalizer.atexit = False
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)


class Libraries:
    """A finder and loader of the packages that are held. `variables` is what they have read."""

    def __init__(self):
        self.variables = set()
        self._needs = defaultdict(set)
        self._held = defaultdict(dict)
        before = set(map(_package, sys.modules)) | sys.stdlib_module_names
        given = set(os.environ)
        with self._recording():
            for name in AHEAD:
                with suppress(ImportError):  # `make test-oldest` installs only some
                    import_module(name)
        self.variables -= _HARMLESS | (os.environ.keys() - given)  # the test's imports set them too
        self._seeders = [sys.modules["numpy"].random.seed]
        self._seeders.append(sys.modules["torch"].default_generator.seed)
        packages = set(map(_package, sys.modules)) - before
        packages = {name for name in packages if PathFinder.find_spec(name)}
        for name in [name for name in sys.modules if _package(name) in packages]:
            self._held[_package(name)][name] = sys.modules.pop(name)
            _imported_ahead.append(name)
        self.keep(dict(self._held))
        _shorten_the_exit()
        sys.meta_path.insert(0, self)

    @contextmanager
    def _recording(self):
        environment = type(os.environ)
        real_import, real_read = builtins.__import__, environment.__getitem__

        def importing(name, globals=None, locals=None, fromlist=(), level=0):
            if globals and not level:
                self._needs[_package(globals.get("__name__") or "")].add(_package(name))
            return real_import(name, globals, locals, fromlist, level)

        def reading(mapping, name):
            if _asks_by_name(sys._getframe(1)):
                self.variables.add(name)
            return real_read(mapping, name)

        builtins.__import__, environment.__getitem__ = importing, reading
        yield
        builtins.__import__, environment.__getitem__ = real_import, real_read

    @staticmethod
    def keep(value):
        """Never freed, so that no fork spends its exit on taking it apart."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))

    def reseed(self):
        for seed in self._seeders:
            seed()

    def find_spec(self, name, path=None, target=None):
        if name not in self._held:
            return None
        spec = PathFinder.find_spec(name)
        if not spec or spec.origin != getattr(self._held[name][name], "__file__", None):
            return None  # the program has its own module of this name
        spec = copy.copy(spec)
        spec.loader = self
        return spec

    def create_module(self, spec):
        return None

    def exec_module(self, placeholder):
        name = placeholder.__name__
        shown, waiting = {}, [name]
        while waiting:
            package = waiting.pop()
            if package in self._held and (package == name or package not in sys.modules):
                shown |= self._held.pop(package)
                waiting += self._needs[package]
        sys.modules.update(shown)
