"""Storage in S3, Google Cloud Storage or Azure, with credentials from the environment."""

from __future__ import annotations

import errno
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, BinaryIO, TypeVar

from writer.errors import InputError
from writer.format.extras import install_command

try:
    import obstore
    from obstore import exceptions
except ImportError:
    raise InputError(
        f"A root in an object store needs obstore. Run `{install_command('cloud')}`."
    ) from None

Answer = TypeVar("Answer")

# Long enough to ride out a server's restart.
RETRY_SECONDS = 60.0
_IN_MEMORY_BYTES = 32 << 20
_TRANSIENT = re.compile(
    r"error sending request|body error|timed out|status code: (5\d\d|429)", re.I
)


class ObjectStore:
    """The `Store` for an `s3://`, `gs://` or `az://` URL."""

    def list(self, path: str) -> tuple[list[str], list[str]]:
        if "://" not in path:  # above the bucket
            return [], []
        found = _call(path, lambda bucket, key: obstore.list_with_delimiter(bucket, key or None))
        folders = [prefix.rpartition("/")[2] for prefix in found["common_prefixes"]]
        own_key = _split(path)[1]  # consoles make an empty object to stand for a folder
        files = [
            one["path"].rpartition("/")[2] for one in found["objects"] if one["path"] != own_key
        ]
        return folders, files

    def read(self, path: str, max_bytes: int) -> bytes:
        def get(bucket: Any, key: str) -> bytes:
            found = obstore.get(bucket, key)
            if (size := found.meta["size"]) > max_bytes:
                raise OSError(errno.EFBIG, f"it has {size:,} bytes, more than {max_bytes:,}", path)
            return found.bytes().to_bytes()

        return _call(path, get)

    def create(self, path: str, data: bytes | memoryview) -> None:
        try:
            _call(path, lambda bucket, key: obstore.put(bucket, key, bytes(data), mode="create"))
        except FileExistsError:
            # A put whose reply was lost is sent again, and then finds its own object in the way.
            with suppress(OSError):
                if self.read(path, len(data)) == data:
                    return
            raise

    @contextmanager
    def replace(self, path: str) -> Iterator[BinaryIO]:
        # Spooled, so that a failed upload can start again.
        with tempfile.TemporaryFile() as spool:
            yield spool
            small = spool.tell() <= _IN_MEMORY_BYTES

            def put(bucket: Any, key: str) -> None:
                spool.seek(0)
                if small:
                    obstore.put(bucket, key, spool.read(), use_multipart=False)
                else:
                    parts = iter(lambda: spool.read(_IN_MEMORY_BYTES), b"")
                    obstore.put(bucket, key, parts, chunk_size=_IN_MEMORY_BYTES, max_concurrency=4)

            _call(path, put)

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            _call(path, obstore.delete)

    def delete_folder(self, path: str) -> None:
        """Does nothing, since a prefix goes with its last object."""

    def location(self, path: str) -> str:
        return path

    def changed_at(self, path: str) -> None:
        return None


def _split(path: str) -> tuple[str, str]:
    scheme, _, rest = path.partition("://")
    bucket, _, key = rest.partition("/")
    return f"{scheme}://{bucket}", key


@cache
def _bucket(url: str, pid: int, endpoint: str | None) -> Any:
    """The client for a bucket. Its threads do not survive a fork, so each process has its own."""
    plain_http = url.startswith("s3:") and endpoint is not None and endpoint.startswith("http://")
    return obstore.store.from_url(
        url,
        client_options={"allow_http": True} if plain_http else None,
        retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=RETRY_SECONDS)},
    )


def _call(path: str, request: Callable[[Any, str], Answer]) -> Answer:
    """Makes a request, and retries it for a while after a transient failure.

    The client itself does not resend a put that may have arrived. Ours are all safe to resend.
    """
    (url, key), deadline, pause = _split(path), time.monotonic() + RETRY_SECONDS, 0.2
    endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT")
    while True:
        try:
            return request(_bucket(url, os.getpid(), endpoint), key)
        except (FileNotFoundError, exceptions.NotFoundError) as error:
            raise FileNotFoundError(errno.ENOENT, _short_message(error), path) from None
        except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
            raise FileExistsError(errno.EEXIST, "it already exists", path) from None
        except (exceptions.BaseError, ValueError) as error:
            if not _TRANSIENT.search(_short_message(error)) or time.monotonic() > deadline:
                hint = "Check the bucket, and the endpoint and credentials in the environment"
                raise OSError(errno.EIO, f"{_short_message(error)}. {hint}", path) from None
        time.sleep(pause)
        pause = min(2 * pause, 5)


def _short_message(error: Exception) -> str:
    """The message, less the dump of Rust's error chain that follows it."""
    return " ".join(str(error).partition("\n\nDebug source")[0].split())
