"""Makes and keeps this process's clients for each bucket."""

from __future__ import annotations

import ctypes
import errno
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from typing import Any

import obstore

from writer.storage.buckets import aws
from writer.storage.buckets.limits import StoreUnavailable

# One connection may hang while the store is well. It is then dropped, and the request is resent.
STALL_SECONDS = 15.0
_UPLOAD_LIMIT, _DOWNLOAD_LIMIT = timedelta(hours=1), timedelta(days=1)

_buckets: dict[tuple[object, ...], Bucket] = {}
_forked_after_use = False


class Bucket:
    """A bucket's clients. Each is made at its first use, since finding credentials may block."""

    def __init__(self, url: str) -> None:
        self.url, self.is_s3 = url, url.startswith("s3:")
        self.creates_once = not self.is_s3  # servers that imitate S3 have to show it
        self.seconds_between_writes = 1.0 if url.startswith("gs:") else 0.0  # Google's limit
        self._writable_at: dict[str, float] = {}
        self._lock = threading.Lock()
        self._clients: dict[bool, Any] = {}

    def client(self, *, for_long_upload: bool = False) -> Any:
        with self._lock:
            if for_long_upload not in self._clients:
                self._clients[for_long_upload] = self._connect(for_long_upload)
            return self._clients[for_long_upload]

    @contextmanager
    def writing(self, key: str) -> Iterator[None]:
        """Waits until this process may write the object again."""
        time.sleep(max(0, self._writable_at.pop(key, 0) - time.monotonic()))
        yield
        now = time.monotonic()
        self._writable_at[key] = now + self.seconds_between_writes
        for other, at in self._writable_at.copy().items():
            if at <= now:
                self._writable_at.pop(other, None)

    def forget_credentials(self) -> None:
        self._clients = {}

    @cached_property
    def boto3_client(self) -> Any:
        return aws.boto3_client(STALL_SECONDS)

    def _connect(self, for_long_upload: bool) -> Any:
        # `timeout` covers a whole body, and `read_timeout` runs on while a body is being sent.
        options: Any = {"timeout": _UPLOAD_LIMIT if for_long_upload else _DOWNLOAD_LIMIT}
        if not for_long_upload:
            options["read_timeout"] = timedelta(seconds=STALL_SECONDS)
        settings = aws.store_settings() if self.is_s3 else {}
        azure = os.environ.get("AZURE_STORAGE_ENDPOINT") if self.url.startswith("az:") else None
        if (settings.get("endpoint") or azure or "").startswith("http://"):
            options["allow_http"] = True
        return obstore.store.from_url(
            self.url, client_options=options, retry_config={"max_retries": 2}, **settings
        )


def bucket_at(url: str) -> Bucket:
    """Raises `StoreUnavailable` in a fork of a process that has used a bucket."""
    if _forked_after_use:
        raise StoreUnavailable(
            errno.ENOTSUP,
            "this process is a fork of one that has used a bucket, and the client does not "
            "survive a fork. Use the bucket from the parent, or start this process with 'spawn'",
            url,
        )
    settings = sorted(
        (n, os.environ.get(n)) for n in os.environ if n.startswith(("AWS_", "AZURE_"))
    )
    key = (url, *settings)
    return _buckets.get(key) or _buckets.setdefault(key, Bucket(url))


def _disown_clients() -> None:
    """Keeps a fork off obstore's one event loop, whose descriptors it shares with the parent."""
    global _forked_after_use
    _forked_after_use = bool(_buckets)
    # Even freeing a client, as Python does at exit, would touch that loop.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_buckets))


os.register_at_fork(after_in_child=_disown_clients)
