"""Computes and caches the live page's answers that have to read every shard."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request

from aggregator.parallel import Cancelled
from aggregator.settings import OnProgress

_KEPT = 32
_IDLE_SECONDS = 600
_LOOK_FOR_DISCONNECT_SECONDS = 0.5

Work = Callable[[OnProgress], dict[str, Any]]
T = TypeVar("T")


class Latest(Generic[T]):
    """Keeps the rows that one thread last paged through, until they have lain unused a while."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, T] = {}
        self._expiry = threading.Timer(0, self._kept.clear)

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        self._expiry.cancel()
        if (found := self._kept.get(key)) is None:
            self._kept.clear()  # first, so that two are never held at once
            found = self._kept[key] = build()
        self._expiry = threading.Timer(_IDLE_SECONDS, self._kept.clear)
        self._expiry.daemon = True
        self._expiry.start()
        return found


@dataclass
class _Job:
    """One answer as JSON, and how many requests wait for it. It is None if it was cancelled."""

    waiting: int = 0
    is_over: bool = False
    is_kept: bool = False
    answer: asyncio.Future[msgspec.Raw | Exception | None] = field(init=False)


class Answers:
    """Computes one answer at a time on a thread of its own, and keeps the latest few.

    Work whose requests have all ended goes on, in case of a reload. If another answer is asked
    for, it is cancelled when it next reports progress.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="gatherless-page")
        self._jobs: dict[Hashable, _Job] = {}

    async def get(self, request: Request, versions: Iterable[Hashable], work: Work) -> msgspec.Raw:
        """Calls `work`, unless this URL has been answered for these versions of the results."""
        key = request.url.path, request.url.query, *versions
        while True:
            job = self._job_for(key, work)
            job.waiting += 1
            try:
                while not job.answer.done():
                    if await request.is_disconnected():
                        raise HTTPException(408, "The request ended before it was answered.")
                    await asyncio.wait([job.answer], timeout=_LOOK_FOR_DISCONNECT_SECONDS)
            finally:
                job.waiting -= 1
            if isinstance(answer := job.answer.result(), Exception):
                raise answer
            if answer:
                return answer

    def _job_for(self, key: Hashable, work: Work) -> _Job:
        job = self._jobs.pop(key, None)
        if not job or (job.answer.done() and not job.is_kept):
            job = _Job()
            job.answer = asyncio.wrap_future(self._thread.submit(self._run, job, work))
        self._jobs[key] = job
        for old in [key for key, one in self._jobs.items() if one.answer.done()][:-_KEPT]:
            del self._jobs[old]
        return job

    def _run(self, job: _Job, work: Work) -> msgspec.Raw | Exception | None:
        def give_way(*progress: object) -> None:
            # Rows that are kept may report to this job while a later one reads them.
            is_wanted = job.waiting or job.is_over
            if not is_wanted and any(other.waiting for other in [*self._jobs.values()]):
                raise Cancelled

        try:
            answer = msgspec.Raw(msgspec.json.encode(found := work(give_way)))
            job.is_kept = not found.get("damage")  # like a failure, its cause may pass
            return answer
        except Cancelled:
            return None
        except Exception as error:  # asyncio would log it, were it raised with nobody waiting
            return error
        finally:
            job.is_over = True
