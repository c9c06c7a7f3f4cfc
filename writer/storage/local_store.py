"""Storage on a local or mounted file system. It takes no locks, which NFS may not honour."""

from __future__ import annotations

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

# The last two are one number on Linux, and two on macOS.
_UNSUPPORTED = {errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP}
_NO_HARD_LINKS = {errno.EPERM, errno.EMLINK, *_UNSUPPORTED}


class LocalStore:
    """The `Store` for a path on a file system."""

    def list(self, path: str) -> tuple[list[str], list[str]]:
        folders: list[str] = []
        files: list[str] = []
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(path) as entries:
            for entry in entries:
                (folders if entry.is_dir(follow_symlinks=False) else files).append(entry.name)
        return folders, files

    def read(self, path: str, max_bytes: int) -> bytes:
        # Others can write here: a link could lead outside, and a pipe would block for ever.
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise OSError(errno.EINVAL, "not a regular file", path)
            if status.st_size > max_bytes:
                found = f"it has {status.st_size:,} bytes, more than {max_bytes:,}"
                raise OSError(errno.EFBIG, found, path)
            return file.read(status.st_size)

    def create(self, path: str, data: bytes | memoryview) -> None:
        with _temporary_path(path) as temporary:
            with open(temporary, "wb") as file:
                file.write(data)
                _sync(file)
            _link_once(temporary, path)
        _sync_folder(os.path.dirname(path))

    @contextmanager
    def replace(self, path: str) -> Iterator[BinaryIO]:
        with _temporary_path(path) as temporary:
            with open(temporary, "wb") as file:
                yield file
                _sync(file)
            _rename(temporary, path)

    def delete(self, path: str) -> None:
        # A link in place of a folder of ours, such as `.claims`, would lead to others' files.
        folder, name = os.path.split(path)
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return
            raise
        try:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=descriptor)
        finally:
            os.close(descriptor)

    def delete_folder(self, path: str) -> None:
        with suppress(OSError):
            os.rmdir(path)

    def location(self, path: str) -> str:
        return path

    def changed_at(self, path: str) -> int | None:
        try:
            return os.stat(path).st_mtime_ns
        except OSError:
            return None


def has_hard_links(folder: str) -> bool:
    """Tells whether `create` is safe from races in this folder. Raises `OSError`."""
    probe = os.path.join(folder, "attempt.json")  # so that a leftover is known as a draft of ours
    with _temporary_path(probe) as first, _temporary_path(probe) as second:
        open(first, "wb").close()
        try:
            os.link(first, second)
        except FileExistsError:  # NFS has resent it
            pass
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            return False
    return True


@contextmanager
def _temporary_path(path: str) -> Iterator[str]:
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    temporary = os.path.join(folder, f".{name}.{secrets.token_hex(4)}.tmp")
    try:
        yield temporary
    finally:
        with suppress(OSError):
            os.unlink(temporary)


def _link_once(temporary: str, path: str) -> None:
    try:
        os.link(temporary, path)
    except FileExistsError:
        # NFS resends a link whose reply was lost, then reports our own file as in the way.
        if not os.path.samefile(temporary, path):
            raise
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        # SMB and bucket mounts have no links. This is their nearest thing, with a short race.
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path) from None
        _rename(temporary, path)


def _rename(temporary: str, path: str) -> None:
    try:
        os.replace(temporary, path)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        why = (
            "this file system cannot rename a file. If it is a mounted bucket, as with Mountpoint "
            "for S3, give the root as s3://bucket/path"
        )
        raise OSError(error.errno, why, path) from None


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _sync_folder(path: str) -> None:
    with suppress(OSError):  # some file systems cannot sync a directory
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
