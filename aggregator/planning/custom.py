"""Users' own metrics: a function of a DataFrame, or a `Metric`, by import path or entry point.

Only a name from the command line or the config file ever gets here. Other people can write to the
watched directory, so nothing in it is a reason to import code.
"""

from __future__ import annotations

import dataclasses
import importlib.util
import inspect
import secrets
import sys
import zlib
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from aggregator.metrics.definition import BadData, Context, Metric, Outcome
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import Samples, Statistics
from writer.errors import InputError
from writer.format.columns import INDEX
from writer.format.result import to_frame

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_ROWS_PER_CHUNK = 1 << 14


def entry_points() -> dict[str, EntryPoint]:
    from importlib import metadata

    return {point.name: point for point in metadata.entry_points(group="gatherless.metrics")}


class Imported:
    """A metric named as `module:name`. Another process that unpickles it imports it again."""

    def __init__(self, path: str, folder: Path) -> None:
        self.path, self.folder = path, folder
        self.metric = import_metric(path, folder)

    def __reduce__(self) -> tuple[type, tuple[str, Path]]:
        return Imported, (self.path, self.folder)


def import_metric(path: str, folder: Path) -> Metric:
    """Imports `module:name`, whose module may also lie in `folder`. Raises `InputError`."""
    module, _, attributes = path.partition(":")
    file = folder / module if module.endswith(".py") else None
    folder = file.parent if file else folder
    # Last, so that a file there cannot take the place of an installed package.
    sys.path.append(str(folder))
    try:
        importlib.invalidate_caches()
        found: Any = _import_file(file) if file else importlib.import_module(module)
        for attribute in attributes.split("."):
            found = getattr(found, attribute)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"Cannot import the metric {path!r}: {type(error).__name__}: {error}. "
            f"Write it as module:function, with the module installed or in {folder}."
        ) from None
    finally:
        sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(str(folder)))
    return as_metric(found)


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


def as_metric(definition: Any) -> Metric:
    if isinstance(definition, Metric):
        return dataclasses.replace(
            definition,
            statistics=_failing_alone(definition.statistics),
            reduce=_failing_alone(definition.reduce),
            code=_fingerprint(definition.statistics, definition.reduce),
        )
    if not callable(definition):
        raise InputError(f"A metric is a name, a function or a Metric, but got {definition!r}.")

    def reduce(samples: Samples, context: Context) -> Any:
        names = list(context.columns)
        chunks = [
            pa.table([rows.index, *map(rows.arrow, names)], [INDEX, *names])
            for rows, _ in samples.reread(_ROWS_PER_CHUNK)
        ]
        return definition(to_frame(pa.concat_tables(chunks)))

    name = getattr(definition, "__name__", type(definition).__name__)
    return Metric(name, _no_statistics, _failing_alone(reduce), code=_fingerprint(definition))


def _no_statistics(rows: Rows, context: Context) -> Statistics:
    return {}


def _failing_alone(function: Callable[[Any, Context], Any]) -> Callable[[Any, Context], Any]:
    """Wraps a user's function, so that whatever it raises, the other metrics carry on."""

    def call(data: Rows | Samples, context: Context) -> Any:
        try:
            value = function(data, context)
        except (BadData, SystemExit) as error:
            raise RuntimeError(f"{type(error).__name__}: {error}") from None
        if isinstance(data, Rows):
            return value
        if isinstance(value, Mapping):
            return Outcome(parts={str(key): float(part) for key, part in value.items()})
        return float(value)

    return call


def _fingerprint(*functions: Callable[..., Any]) -> str:
    """Checksums the functions' files, so that an edited metric is computed again."""
    checksum = 0
    for function in functions:
        try:
            checksum = zlib.crc32(Path(inspect.getfile(function)).read_bytes(), checksum)
        except (TypeError, OSError):  # typed into a notebook, say: never taken for the same
            return secrets.token_hex(4)
    return f"{checksum:08x}"
