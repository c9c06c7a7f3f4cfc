"""Makes one request of a bucket, with retries, in a thread that the caller can walk away from.

A call into obstore can be neither interrupted nor given a time-out of its own.
"""

from __future__ import annotations

import errno
import re
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TypeVar

import obstore
from obstore import exceptions

from writer.background import BackgroundCall, backoff
from writer.storage.buckets.clients import Bucket, bucket_at
from writer.storage.buckets.limits import OutageBudget, Silence, StoreUnavailable

Answer = TypeVar("Answer")

ABSENCES = (FileNotFoundError, exceptions.NotFoundError)
CONFLICTS = (exceptions.AlreadyExistsError, exceptions.PreconditionError)
PROBE_SECONDS = 1.0
_LOOK_SECONDS = 0.05
_TRANSIENT = re.compile(
    r"error sending request|body error|response body|timed out|status code: ((?!501)5\d\d|408|429)"
    r"|<Code>(RequestTimeout|InternalError|SlowDown)<|Could not connect|Read timeout",
    re.I,
)
_BAD_KEY = re.compile(r"empty path segment|illegal character sequence|Error parsing Path", re.I)
_HINT = "Check the bucket, the endpoint and the credentials"


class BadKey(PermissionError):
    """obstore takes no key with `//`, a part that is `.` or `..`, or a control character."""


class BucketRequest:
    """One operation on the object or prefix at `path`."""

    def __init__(self, path: str, budget: OutageBudget | None) -> None:
        scheme, _, rest = path.partition("://")
        name, _, self.key = rest.partition("/")
        self.path, self.bucket = path, bucket_at(f"{scheme}://{name}")
        self.silence = Silence(budget)
        self._trouble = "no reply"
        self._probe: Future[None] | None = None

    def send(self, call: Callable[[Bucket], Answer], *, probing: bool = False) -> Answer:
        """Returns what `call` does, which must be safe to repeat. Raises `OSError`.

        An upload shows no progress. With `probing`, it goes on while the store answers others.
        """
        pauses, may_renew = backoff(0.2, 3), True
        while True:
            self._raise_if_too_long()
            future = BackgroundCall(lambda: call(self.bucket), "request")
            while wait([future], _LOOK_SECONDS).not_done:
                if probing:
                    self._keep_probing()
                self._raise_if_too_long()
            if (error := future.exception()) is None:
                return future.result()
            self._trouble = _short_message(error)
            if known := self._about_the_file(error):
                raise known from None
            if isinstance(error, CONFLICTS) or _TRANSIENT.search(self._trouble):
                self._pause(next(pauses))
            elif may_renew:  # another program may have put new keys in the credentials file
                may_renew = False
                self.bucket.forget_credentials()
            else:
                raise StoreUnavailable(errno.EACCES, f"{self._trouble}. {_HINT}", self.path)

    def _about_the_file(self, error: BaseException) -> OSError | None:
        if isinstance(error, ABSENCES):
            return FileNotFoundError(errno.ENOENT, self._trouble, self.path)
        if isinstance(error, OSError) and error.errno == errno.EFBIG:
            return error
        if _BAD_KEY.search(self._trouble):
            return BadKey(errno.EACCES, self._trouble, self.path)
        return None

    def _pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            time.sleep(_LOOK_SECONDS)
            self._raise_if_too_long()
        self.silence.note_pause(seconds)

    def _raise_if_too_long(self) -> None:
        if self.silence.is_too_long():
            why = f"the store does not answer ({self._trouble}). {_HINT}"
            raise StoreUnavailable(errno.ETIMEDOUT, why, self.path)

    def _keep_probing(self) -> None:
        def probe() -> None:
            time.sleep(PROBE_SECONDS)
            with suppress(*ABSENCES):
                obstore.head(self.bucket.client(), self.key)
            self.silence.end()

        if self._probe is None or self._probe.done():
            self._probe = BackgroundCall(probe, "request")


def _short_message(error: BaseException) -> str:
    """The message, less the dump of Rust's error chain that follows it."""
    return " ".join(str(error).partition("\n\nDebug source")[0].split())
