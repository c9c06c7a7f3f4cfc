"""The few things that Gatherless asks of storage, and a folder to do them in.

>>> folder = Folder.at("evals") / "eval" / "0"
>>> folder.name, folder.parent.name
('0', 'eval')
"""

from __future__ import annotations

import os
import posixpath
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple, Protocol

from writer.errors import InputError
from writer.storage.buckets.limits import OutageBudget
from writer.storage.local_store import LocalStore

PathLike = str | os.PathLike[str]


class Listing(NamedTuple):
    """The names of the folders and the files in one folder."""

    folders: list[str]
    files: list[str]


class Store(Protocol):
    """The operations that a kind of storage must offer.

    A file appears whole or not at all. Every failure is an `OSError`, and one that says nothing
    of the file is a `StoreUnavailable`.
    """

    def list(self, path: str) -> tuple[list[str], list[str]]:
        """The names of the folders and the files in `path`. Both are empty if it is absent."""

    def read(self, path: str, max_bytes: int) -> bytes:
        """The file's bytes. Refuses a file longer than `max_bytes`."""

    def create(self, path: str, data: bytes | memoryview) -> None:
        """Store durably, once. Raises `FileExistsError` if another process was first."""

    def replace(self, path: str) -> AbstractContextManager[BinaryIO]:
        """A stream whose content takes the place of `path` when the block ends cleanly."""

    def delete(self, path: str) -> None:
        """Remove a file, if it is there and its folder is no link."""

    def delete_folder(self, path: str) -> None:
        """Remove a folder, if it is there and empty."""

    def location(self, path: str) -> str:
        """Where another program finds this file."""

    def changed_at(self, path: str) -> int | None:
        """A number that changes with a folder's entries, or None if only listing can tell."""


@dataclass(frozen=True)
class Folder:
    """A folder in any store, and the operations on its files."""

    path: str
    store: Store = field(compare=False, repr=False)

    @staticmethod
    def at(location: PathLike, budget: OutageBudget | None = None) -> Folder:
        """With `budget`, a bucket's outages may cost this folder and those around it no more."""
        path = os.fspath(location)
        # pathlib folds the two slashes of a URL into one, which would make it a local folder.
        if url := re.match(r"(s3|gs|az)://?(.*)", path):
            from writer.storage.object_store import ObjectStore

            parts = [part for part in url[2].split("/") if part]
            if not parts:
                raise InputError(f"{path!r} names no bucket. Write it as {url[1]}://bucket/evals.")
            return Folder(f"{url[1]}://{'/'.join(parts)}", ObjectStore(budget))
        if "://" in path:
            raise InputError(f"{path!r} is neither a directory nor an s3://, gs:// or az:// URL.")
        return Folder(os.path.abspath(os.path.expanduser(path)), LocalStore())

    def __truediv__(self, name: str) -> Folder:
        return Folder(self.path_of(name), self.store)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Folder:
        return Folder(posixpath.dirname(self.path), self.store)

    @property
    def is_in_bucket(self) -> bool:
        return "://" in self.path

    def path_of(self, name: str) -> str:
        return posixpath.join(self.path, name)

    def list(self) -> Listing:
        """What is here, sorted, less the dot-prefixed names of unfinished files."""
        folders, files = self.store.list(self.path)
        return Listing(
            sorted(name for name in folders if not name.startswith(".")),
            sorted(name for name in files if not name.startswith(".")),
        )

    def read(self, name: str, max_bytes: int) -> bytes:
        return self.store.read(self.path_of(name), max_bytes)

    def create(self, name: str, data: bytes | memoryview) -> None:
        self.store.create(self.path_of(name), data)

    def replace(self, name: str) -> AbstractContextManager[BinaryIO]:
        return self.store.replace(self.path_of(name))

    def delete(self, name: str) -> None:
        self.store.delete(self.path_of(name))

    def delete_if_empty(self) -> None:
        self.store.delete_folder(self.path)

    def changed_at(self) -> int | None:
        return self.store.changed_at(self.path)
