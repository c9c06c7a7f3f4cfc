"""One sink's queue: delivers in a thread, retries with back-off, and keeps the receipts."""

from __future__ import annotations

import posixpath
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice

from aggregator.parallel import Cancelled
from aggregator.process_pool import ProcessPool, TaskLost
from aggregator.sinks.base import Delivery, Sink
from aggregator.sinks.receipts import Receipts
from writer.background import backoff
from writer.format.messages import without_secrets
from writer.format.result import Result
from writer.storage.folder import Folder

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1.0, 60.0
DELIVERY_SECONDS = 600.0


class SinkQueue:
    """Holds the results that one sink is owed, and delivers them from a thread."""

    def __init__(self, sink: Sink, top: Folder, tell: Callable[[str], None]) -> None:
        self._sink, self._receipts, self._tell = sink, Receipts(sink, top), tell
        self._pending: dict[str, Result] = {}
        self._given_up: list[Result] = []
        self._changed = threading.Condition()
        self._last_round = self._stopped = self._said_down = self._said_no_receipt = False
        self._pool = ProcessPool(partial(_prepared, sink), DELIVERY_SECONDS)
        self._pool.start()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def offer(self, result: Result) -> None:
        is_failure = result.state == "failed" and not self._sink.numbers_only
        if result.state == "complete" or result.withdrawn or is_failure:
            with self._changed:
                for place, one in list(self._pending.items()):
                    if _makes_obsolete(result, one):
                        del self._pending[place]
                self._pending[_place_of(result)] = result
                self._changed.notify()

    def begin_last_round(self) -> None:
        """Gives what is pending one more try, at once."""
        with self._changed:
            self._last_round = True
            self._changed.notify()

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._pool.close()
            left = [*self._given_up, *self._pending.values()]
        try:
            owed = sum(self._receipts.still_owed(result) is not None for result in left)
        except OSError:  # the receipts are out of reach
            owed = len(left)
        if owed:
            self._tell(
                f"warning: --{self._sink.name} has not received {owed} of the results. "
                "Run `aggregator watch` with the same options to send them."
            )

    def _work(self) -> None:
        pauses = backoff(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
        while batch := self._next_batch():
            is_last_try = self._last_round
            failure = self._deliver(batch)
            with self._changed:
                if self._stopped:
                    return
                self._dequeue(batch, retry=failure is not None and not is_last_try)
                self._report(failure)
                if failure is None:
                    pauses = backoff(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
                elif is_last_try:
                    self._given_up += batch
                elif not self._last_round:
                    # A new result ends the pause: it may be only the old one that is refused.
                    self._changed.wait(next(pauses))
        self._pool.close()
        self._pool.join()

    def _next_batch(self) -> list[Result]:
        with self._changed:
            self._changed.wait_for(lambda: self._pending or self._last_round)
            first = list(islice(self._pending.values(), self._sink.batch_size))
        return [result for result in first if result.run == first[0].run]

    def _dequeue(self, batch: list[Result], *, retry: bool) -> None:
        """Removes a batch. What failed goes to the back, so that it cannot block the rest."""
        for result in batch:
            if self._pending.get(place := _place_of(result)) is result:
                del self._pending[place]
                if retry:
                    self._pending[place] = result

    def _deliver(self, batch: list[Result]) -> str | None:
        """Sends what the sink lacks of these results. Returns the reason if that fails."""
        try:
            owed = [one for result in batch if (one := self._receipts.still_owed(result))]
            if owed:
                self._pool.run(_send, owed, seconds=DELIVERY_SECONDS, reply=self._say)
        except OSError as error:
            return str(error)
        except (TaskLost, Cancelled) as lost:  # it is cancelled by `stop`, which says what is left
            return f"it {lost}"
        for delivery in owed:
            self._keep_receipt(delivery.result)
        return None

    def _keep_receipt(self, result: Result) -> None:
        try:
            self._receipts.record(result)
        except OSError as error:
            if not self._said_no_receipt:
                self._said_no_receipt = True
                self._say(
                    f"warning: cannot note what --{self._sink.name} has received ({error}), "
                    "so a restart will send it again."
                )

    def _report(self, failure: str | None) -> None:
        option = f"--{self._sink.name}"
        if failure is not None and not self._said_down:
            self._said_down = True
            why = without_secrets(" ".join(failure.split()))[:400]
            self._say(f"warning: {option} failed, and will be tried again: {why}")
        elif failure is None and self._said_down and not (self._pending or self._given_up):
            self._said_down = False
            self._say(f"{option} has caught up.")

    def _say(self, message: str) -> None:
        with suppress(OSError):  # a closed terminal must not end the deliveries
            self._tell(message)


def _prepared(sink: Sink) -> Sink:
    with suppress(Exception):  # `send` will meet the same failure, and report it
        sink.prepare()
    return sink


def _send(sink: Sink, deliveries: list[Delivery]) -> None:
    try:
        sink.send(deliveries)
    except Exception as error:  # its class may be the library's, which the parent must not import
        raise OSError(str(error) or type(error).__name__) from None


def _makes_obsolete(new: Result, pending: Result) -> bool:
    """Tells whether a result that is still queued would undo a newer one."""
    if new.state == "superseded":  # numbers that arrived with their retraction would stay
        return pending.path == new.path
    is_retraction = pending.state == "superseded"
    return new.state == "complete" and is_retraction and pending.folder.parent == new.folder.parent


def _place_of(result: Result) -> str:
    """Returns a result's key in the queue. A newer attempt replaces an older, unless they tie."""
    is_apart = result.ties_for_newest or result.state == "superseded"
    return result.path if is_apart else posixpath.dirname(result.path)
