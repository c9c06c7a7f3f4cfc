"""Makes the next claim in the background, where waiting for it would hold up the loop."""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

Item = TypeVar("Item")

# A claim that is made early keeps its ids from idle workers, so few are, and none if the wait
# would be this small a share of the work.
_MAX_AHEAD = 4
_NEGLIGIBLE_SHARE = 0.002
# A loader asks for its first batches all at once, which says nothing of the loop's pace.
_MEASURE_FIRST_SECONDS = 0.02


def fetched_ahead(items: Iterator[Item], may_be_early: Callable[[], bool]) -> Iterator[Item]:
    """Yields `items`, which a thread fetches just far enough ahead, while that `may_be_early`."""
    requests = queue.SimpleQueue[bool]()
    answers = queue.SimpleQueue[tuple[list[Item] | Exception, float]]()

    def fetch() -> None:
        while requests.get():
            began = time.perf_counter()
            try:
                answers.put(([next(items)], time.perf_counter() - began))
            except StopIteration:
                answers.put(([], 0))
            except Exception as error:
                answers.put((error, 0))

    threading.Thread(target=fetch, name="gatherless-claims", daemon=True).start()
    asked = count = 0
    slowest = working = 0.0
    try:
        while True:
            if not asked:
                requests.put(True)
            (found, seconds), asked = answers.get(), max(0, asked - 1)
            if isinstance(found, Exception):
                raise found
            if not found:
                return
            slowest = max(seconds, 0.9 * slowest) if count else 0.0  # the first one also lists
            if (
                working > _MEASURE_FIRST_SECONDS
                and may_be_early()
                and (share := slowest * count / working) > _NEGLIGIBLE_SHARE
            ):
                for _ in range(asked, min(_MAX_AHEAD, math.ceil(3 * share))):
                    requests.put(True)
                    asked += 1
            began = time.perf_counter()
            yield found[0]
            working, count = working + time.perf_counter() - began, count + 1
    finally:
        requests.put(False)
