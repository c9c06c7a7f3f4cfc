"""Storage in S3, Google Cloud Storage or Azure."""

from __future__ import annotations

import errno
import io
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, Literal

from writer.errors import InputError
from writer.extras import install_command

try:
    import obstore
except ImportError:
    raise InputError(
        f"A root in an object store needs obstore. Run `{install_command('cloud')}`."
    ) from None

from writer.storage.buckets.aws import has_boto3
from writer.storage.buckets.clients import Bucket
from writer.storage.buckets.limits import OutageBudget, StoreUnavailable
from writer.storage.buckets.requests import ABSENCES, CONFLICTS, BadKey, BucketRequest

_IN_MEMORY_BYTES = 32 << 20
_SHORT_UPLOAD_BYTES = 32 << 10
_USABLE_NAME = re.compile(r"[^\x00-\x1f\x7f]+")

Names = tuple[list[str], list[str]]
Outcome = Literal["stored", "ours", "theirs"]


class ObjectStore:
    """The `Store` for an `s3://`, `gs://` or `az://` URL."""

    def __init__(self, budget: OutageBudget | None = None) -> None:
        self._budget = budget

    def __reduce__(self) -> tuple[type[ObjectStore], tuple[()]]:
        return ObjectStore, ()  # the budget is this process's

    def list(self, path: str) -> Names:
        if "://" not in path:  # above the bucket
            return [], []
        request = BucketRequest(path, self._budget)
        try:
            return request.send(lambda bucket: _list(bucket, request.key))
        except BadKey as error:  # one such key fails obstore's whole listing
            if request.bucket.is_s3 and has_boto3():
                return request.send(lambda bucket: _list_with_boto3(bucket, request.key))
            why = f"{path} is left out, because of a key in it: {error.strerror}. Rename that key."
            warnings.warn(why, stacklevel=1)
            raise

    def read(self, path: str, max_bytes: int) -> bytes:
        request = BucketRequest(path, self._budget)

        def get(bucket: Bucket) -> bytes:
            found, data = obstore.get(bucket.client(), request.key), io.BytesIO()
            if (size := found.meta["size"]) > max_bytes:
                raise OSError(errno.EFBIG, f"it has {size:,} bytes, more than {max_bytes:,}", path)
            for chunk in found.stream(min_chunk_size=1):
                data.write(chunk)
                request.silence.end()
            return data.getvalue()

        return request.send(get)

    def create(self, path: str, data: bytes | memoryview) -> None:
        request = BucketRequest(path, self._budget)
        if _put_if_absent(request, data) == "theirs":
            raise FileExistsError(errno.EEXIST, "it already exists", path)
        if not request.bucket.creates_once:
            if _put_if_absent(BucketRequest(path, self._budget), data) == "stored":
                why = (
                    "the server ignores If-None-Match, so two processes could claim one rank. "
                    "Upgrade it, or use another"
                )
                raise StoreUnavailable(errno.ENOTSUP, why, path)
            request.bucket.creates_once = True

    @contextmanager
    def replace(self, path: str) -> Iterator[BinaryIO]:
        # Spooled, so that a failed upload can start again.
        with tempfile.TemporaryFile() as spool:
            yield spool
            size, request = spool.tell(), BucketRequest(path, self._budget)
            is_long = size > _SHORT_UPLOAD_BYTES

            def put(bucket: Bucket) -> None:
                client, key = bucket.client(for_long_upload=is_long), request.key
                spool.seek(0)
                if size <= _IN_MEMORY_BYTES:
                    obstore.put(client, key, spool.read(), use_multipart=False)
                else:
                    parts = iter(lambda: spool.read(_IN_MEMORY_BYTES), b"")
                    obstore.put(client, key, parts, chunk_size=_IN_MEMORY_BYTES, max_concurrency=4)

            with request.bucket.writing(request.key):
                request.send(put, probing=is_long)

    def delete(self, path: str) -> None:
        request = BucketRequest(path, self._budget)
        with suppress(FileNotFoundError):
            request.send(lambda bucket: obstore.delete(bucket.client(), request.key))

    def delete_folder(self, path: str) -> None:
        """Does nothing, since a prefix goes with its last object."""

    def location(self, path: str) -> str:
        return path

    def changed_at(self, path: str) -> None:
        return None


def _put_if_absent(request: BucketRequest, data: bytes | memoryview) -> Outcome:
    """Believes that an object is in the way only once it has seen that object.

    S3 answers 409 to a put that races with another, which may itself fail. obstore reports that as
    it does an existing object, and does not retry it.
    """
    is_long = len(data) > _SHORT_UPLOAD_BYTES

    def put(bucket: Bucket) -> Outcome:
        client = bucket.client(for_long_upload=is_long)
        try:
            obstore.put(client, request.key, bytes(data), mode="create")
        except CONFLICTS:
            with suppress(*ABSENCES):
                found = obstore.get(bucket.client(), request.key)
                # A put whose reply was lost is sent again, and finds its own object in the way.
                is_ours = found.meta["size"] == len(data) and bytes(found.bytes()) == data
                return "ours" if is_ours else "theirs"
            raise
        return "stored"

    with request.bucket.writing(request.key):
        return request.send(put, probing=is_long)


def _list(bucket: Bucket, key: str) -> Names:
    found = obstore.list_with_delimiter(bucket.client(), key or None)
    folders = [prefix.rpartition("/")[2] for prefix in found["common_prefixes"] if prefix != key]
    # Consoles make an empty object to stand for a folder.
    files = [one["path"].rpartition("/")[2] for one in found["objects"] if one["path"] != key]
    return folders, files


def _list_with_boto3(bucket: Bucket, key: str) -> Names:
    prefix = key and f"{key}/"
    lister = bucket.boto3_client.get_paginator("list_objects_v2")
    pages = [*lister.paginate(Bucket=bucket.url.partition("://")[2], Prefix=prefix, Delimiter="/")]

    def names(group: str, field: str) -> list[str]:
        keys = (one[field] for page in pages for one in page.get(group, ()))
        found = (one.removeprefix(prefix).removesuffix("/") for one in keys)
        return [name for name in found if _USABLE_NAME.fullmatch(name) and name.strip(".")]

    return names("CommonPrefixes", "Prefix"), names("Contents", "Key")
