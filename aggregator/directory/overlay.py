"""`--output`: the aggregator's own files go to a folder of their own, and the root is only read."""

from __future__ import annotations

import errno
import posixpath
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import BinaryIO

from aggregator.shards.files import is_scorer_file
from writer.format import paths
from writer.storage.folder import Folder


def with_output(top: Folder, output: Folder) -> Folder:
    return Folder(top.path, _Overlay(top, output))


def _is_ours(path: str) -> bool:
    folder, name = posixpath.split(path)
    is_scorers = is_scorer_file(name) or posixpath.basename(folder) == paths.VERDICTS
    return name in (paths.METRICS, paths.PREDICTIONS) or name.startswith(".") or is_scorers


@dataclass(frozen=True)
class _Overlay:
    top: Folder
    output: Folder

    def _mirror(self, path: str) -> str:
        inside = f"{path}/".startswith(self.top.path_of(""))
        # Only an attempt's siblings lie outside, when `top` is that attempt.
        relative = path[len(self.top.path) :] if inside else f".beside/{posixpath.basename(path)}"
        return self.output.path_of(relative.lstrip("/")).rstrip("/")

    def _file(self, path: str) -> str:
        folder, name = posixpath.split(path)
        return posixpath.join(self._mirror(folder), name)

    def location(self, path: str) -> str:
        return self._file(path) if _is_ours(path) else path

    def list(self, path: str) -> tuple[list[str], list[str]]:
        folders, files = self.top.store.list(path)
        ours = self.output.store.list(self._mirror(path))[1]
        theirs = [file for file in files if not _is_ours(f"{path}/{file}")]
        return folders, [*theirs, *(file for file in ours if _is_ours(f"{path}/{file}"))]

    def read(self, path: str, max_bytes: int) -> bytes:
        store = self.output.store if _is_ours(path) else self.top.store
        return store.read(self.location(path), max_bytes)

    def create(self, path: str, data: bytes | memoryview) -> None:
        self.output.store.create(self._writable(path), data)

    def replace(self, path: str) -> AbstractContextManager[BinaryIO]:
        return self.output.store.replace(self._writable(path))

    def delete(self, path: str) -> None:
        self.output.store.delete(self._writable(path))

    def _writable(self, path: str) -> str:
        if not _is_ours(path):
            raise OSError(errno.EROFS, "with --output the root is only read", path)
        return self._file(path)

    def delete_folder(self, path: str) -> None:
        self.output.store.delete_folder(self._mirror(path))

    def changed_at(self, path: str) -> int | None:
        stamp = self.top.store.changed_at(path)
        return stamp and stamp + (self.output.store.changed_at(self._mirror(path)) or 0)
