"""What a sink is given, and what it has to do."""

from __future__ import annotations

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import ClassVar

from aggregator.process_pool import ask_parent
from aggregator.shards import files
from writer.errors import InputError
from writer.extras import install_command
from writer.format.result import Result
from writer.storage.folder import Folder


@dataclass(frozen=True)
class Delivery:
    """One result, as it is sent to one sink.

    `numbers` are the result's metrics that this sink lacks, less the nulls. If the result has been
    withdrawn, or cut off by a rerun, they are NaN for each that the sink was sent.
    """

    result: Result
    numbers: dict[str, float]
    root: Folder
    is_one_of_many_runs: bool


class Sink(ABC):
    """A destination for results, such as a tracking service.

    It is made in `watch` itself. `prepare` and `send` run in a process of their own, and may block.
    """

    name: ClassVar[str]  # of its option, and of its library and extra if it needs one
    metavar: ClassVar[str]
    help: ClassVar[str]
    needs_library: ClassVar[bool] = True
    numbers_only: ClassVar[bool] = True
    batch_size: ClassVar[int] = 1
    address_variables: ClassVar[tuple[str, ...]] = ()  # these too decide where results land

    def __init__(self, target: str) -> None:
        if not target.strip():
            raise InputError(f"--{self.name} is empty. Give it a {self.metavar}, or leave it out.")
        if self.needs_library and not _is_installed(self.name):
            raise InputError(
                f"--{self.name} needs a library that is not installed. "
                f"Run `{install_command(self.name)}`."
            )
        self.target = target

    @property
    def receipt_file(self) -> str:
        """The name of this sink's receipts. Two sinks share it only if they send to one place."""
        variables = [os.environ.get(name, "") for name in self.address_variables]
        return files.receipt_file(self.name, digest("\0".join([self.target, *variables])))

    def prepare(self) -> None:
        """Imports the library, ahead of the first result."""
        if self.needs_library:
            import_module(self.name)

    @abstractmethod
    def send(self, deliveries: Sequence[Delivery]) -> None:
        """Sends up to `batch_size` results of one run. Returns once they are stored, or raises."""


def tell(message: str) -> None:
    """Has `watch` print a line. Only `Sink.send` may call this."""
    ask_parent(message)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def _is_installed(library: str) -> bool:
    spec = find_spec(library)
    return spec is not None and spec.origin is not None  # a mere folder called wandb has none
