"""Answers `api/compare`. Comparisons run one at a time, on a thread that no other route needs."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request

from aggregator.analysis.compare import compare
from aggregator.analysis.intervals import Bootstrap
from aggregator.parallel import Cancelled
from aggregator.report.comparison import describe_comparison
from aggregator.report.summaries import version_of
from aggregator.settings import Execution, Settings
from aggregator.spilling.memory import Memory
from writer.errors import GatherlessError
from writer.format.result import Result

_KEPT = 16
_LOOK_FOR_DISCONNECT_SECONDS = 0.5


@dataclass
class _Job:
    """One comparison, and how many requests wait for it. Its outcome is None if it gave way."""

    waiting: int = 0
    outcome: asyncio.Future[dict[str, Any] | HTTPException | None] = field(init=False)


class LiveComparisons:
    """Compares the evaluations that `find` looks up, and keeps the latest answers.

    One that nobody waits for any more goes on, for a reload, until another is asked for.
    """

    def __init__(
        self,
        find: Callable[[str], Result],
        settings: Settings,
        bootstrap: Bootstrap | None,
        memory: Memory,
    ) -> None:
        self._memory = memory
        self._find, self._settings, self._bootstrap = find, settings, bootstrap or Bootstrap()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="gatherless-compare")
        self._jobs: dict[Hashable, _Job] = {}

    async def answer(self, request: Request) -> dict[str, Any]:
        """Waits for the comparison of the keys `a` and `b`. Raises `HTTPException`."""
        a, b = [await run_in_threadpool(self._side, request, name) for name in "ab"]
        versions = tuple((one.path, version_of(one)) for one in (a, b))
        while True:
            job = self._job_for(versions, a, b)
            job.waiting += 1
            try:
                while not job.outcome.done():
                    if await request.is_disconnected():
                        raise HTTPException(408, "The request ended before the comparison did.")
                    await asyncio.wait([job.outcome], timeout=_LOOK_FOR_DISCONNECT_SECONDS)
            finally:
                job.waiting -= 1
            if isinstance(outcome := job.outcome.result(), HTTPException):
                raise outcome
            if outcome:
                return outcome

    def _side(self, request: Request, name: str) -> Result:
        if name not in request.query_params:
            raise HTTPException(400, "Name two evaluations, as in api/compare?a=KEY&b=KEY.")
        result = self._find(request.query_params[name])
        if result.error:
            raise HTTPException(409, f"{name.upper()} is {result.state}. {result.error}")
        return result

    def _job_for(self, versions: Hashable, a: Result, b: Result) -> _Job:
        job = self._jobs.pop(versions, None)
        # A failure is not kept, since its cause may pass.
        if not job or (job.outcome.done() and not isinstance(job.outcome.result(), dict)):
            job = _Job()
            job.outcome = asyncio.wrap_future(self._thread.submit(self._compare, job, a, b))
        self._jobs[versions] = job
        for old in [key for key, one in self._jobs.items() if one.outcome.done()][:-_KEPT]:
            del self._jobs[old]
        return job

    def _compare(self, job: _Job, a: Result, b: Result) -> dict[str, Any] | HTTPException | None:
        def give_way(*progress: object) -> None:
            if not job.waiting and any(other.waiting for other in [*self._jobs.values()]):
                raise Cancelled

        bootstrap = dataclasses.replace(self._bootstrap, on_progress=give_way)
        try:
            execution = Execution(memory=self._memory, on_progress=give_way)
            compared = compare(a, b, self._settings, execution, bootstrap, 0)
            return describe_comparison(compared, self._settings, bootstrap)
        except Cancelled:
            return None
        except Exception as error:
            why = error if isinstance(error, GatherlessError | OSError) else repr(error)
            return HTTPException(409, f"They cannot be compared. {why}")
