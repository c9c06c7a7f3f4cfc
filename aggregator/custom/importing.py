"""Imports a user's metric by its import path or entry point.

Only a name from the command line or the config file ever gets here. Other people can write to the
watched directory, so nothing in it is a reason to import code.
"""

from __future__ import annotations

import importlib.util
import inspect
import sys
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from aggregator.custom.wrapping import as_metric
from aggregator.metrics.metric import Metric
from writer.errors import InputError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

Importer = Callable[[str, Path], Metric]


def entry_points() -> dict[str, EntryPoint]:
    from importlib import metadata

    return {point.name: point for point in metadata.entry_points(group="gatherless.metrics")}


class Source(Protocol):
    """Where a child process gets a user's metric from. It can be hashed and pickled."""

    @property
    def name(self) -> str: ...

    def load(self) -> Any:
        """Returns the user's own object. Raises `InputError`."""

    def checksum(self, definition: Any, modules: Iterable[ModuleType]) -> tuple[str, bool]:
        """Returns a checksum of what was loaded, and whether it covers the whole metric."""


class ImportPath(NamedTuple):
    """`module:name`, and a folder in which the module may lie."""

    name: str
    folder: Path

    def load(self) -> Any:
        module, _, attributes = self.name.partition(":")
        file = self.folder / module if module.endswith(".py") else None
        folder = file.parent if file else self.folder
        # Last, so that a file there cannot take the place of an installed package.
        sys.path.append(str(folder))
        try:
            importlib.invalidate_caches()
            found = _import_file(file) if file else importlib.import_module(module)
            return attrgetter(attributes)(found)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"Cannot import the metric {self.name!r}: {type(error).__name__}: {error}. "
                f"Write it as module:function, with the module installed or in {folder}."
            ) from None
        finally:
            sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(str(folder)))

    def checksum(self, definition: Any, modules: Iterable[ModuleType]) -> tuple[str, bool]:
        return checksum_of_code(self.name, definition, modules)


class Imported:
    """A metric named as `module:name`. Another process that unpickles it imports it again."""

    def __init__(self, path: str, folder: Path, importer: Importer) -> None:
        self.path, self.folder = path, folder
        self.metric = importer(path, folder)

    def __reduce__(self) -> tuple[type, tuple[str, Path, Importer]]:
        return Imported, (self.path, self.folder, import_metric)


def import_metric(path: str, folder: Path) -> Metric:
    """Imports a metric into this process. Raises `InputError`."""
    return as_metric(ImportPath(path, folder).load())


def _import_file(file: Path) -> ModuleType:
    """Imports a file under its own name, by which Ray's workers find it, unless that is taken."""
    file = file.resolve()
    usual = importlib.util.find_spec(file.stem) if file.stem.isidentifier() else None
    if usual and usual.origin and Path(usual.origin).resolve() == file:
        return importlib.import_module(file.stem)
    name = f"gatherless_metrics_{zlib.crc32(bytes(file)):08x}"
    loader = SourceFileLoader(name, str(file))
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    loader.exec_module(module)
    return module


def checksum_of_code(path: str, definition: Any, modules: Iterable[ModuleType]) -> tuple[str, bool]:
    """Checksums a metric's files, and those of the user's own among the modules that it imported.

    It also tells whether the files define the whole metric. They do not for an object with state.
    """
    parts: list[Any] = (
        [definition.statistics, definition.reduce]
        if isinstance(definition, Metric)
        else [definition]
    )
    own = []
    for function in parts:
        with suppress(TypeError):
            own.append(inspect.getfile(function))
    named = path.partition(":")[0]
    others = {
        file
        for module in modules
        if (file := vars(module).get("__file__"))
        and (module.__name__ == named or not _is_installed(module.__name__, file))
    }
    checksum, is_all = 0, len(own) == len(parts)
    for file in [*own, *sorted(others - {*own})]:
        try:
            checksum = zlib.crc32(Path(file).read_bytes(), checksum)
        except OSError:
            is_all = is_all and file not in own
    return f"{checksum:08x}", is_all


def _is_installed(module: str, file: str) -> bool:
    package = module.partition(".")[0]
    is_ours_or_pythons = package in ("aggregator", "writer", *sys.stdlib_module_names)
    return is_ours_or_pythons or bool({"site-packages", "dist-packages"} & {*Path(file).parts})
