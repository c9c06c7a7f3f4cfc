"""Loads a metric that the job pickled. The bytes come only from the job's own pipe."""

from __future__ import annotations

import hashlib
import pickle
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from aggregator.custom.importing import checksum_of_code
from aggregator.custom.trainer_function import from_trainer_function
from writer.errors import InputError
from writer.format.job_metrics import CODE_PREFIX, TrainerFunction


@dataclass(frozen=True)
class FromJob:
    """A `Source` that is a pickle, with the job's `sys.path` for the modules that it refers to."""

    name: str
    data: bytes = field(repr=False)
    path: tuple[str, ...] = field(repr=False, compare=False)

    def load(self) -> Any:
        sys.path[:] = dict.fromkeys([*self.path, *sys.path])
        try:
            found = pickle.loads(self.data)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"The job's metric {self.name!r} cannot be unpickled in another process: "
                f"{type(error).__name__}: {error}."
            ) from None
        return from_trainer_function(found) if isinstance(found, TrainerFunction) else found

    def checksum(self, definition: Any, modules: Iterable[ModuleType]) -> tuple[str, bool]:
        files, _ = checksum_of_code("", None, modules)
        return CODE_PREFIX + hashlib.sha256(self.data + files.encode()).hexdigest()[:12], True
