"""`watch --keep-last`: frees space after each result, without reading finished steps again."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from aggregator.directory.discovery import Attempt, step_order
from aggregator.results.clean import CompleteStep, plan_attempts, plan_samples, steps_to_keep
from aggregator.results.removal import Removal, carry_out
from aggregator.results.status import Phase, Status
from aggregator.settings import Settings
from writer.storage.folder import Folder


class Retention:
    """Applies the rules of `aggregator clean --keep-last`. `read` gives a step's timed statuses."""

    def __init__(
        self, keep_last: int, settings: Settings, read: Callable[[Folder], list[Status]]
    ) -> None:
        self._keep_last, self._settings, self._read = keep_last, settings, read
        # These are by name. A step is `_open` while more could be removed there.
        self._complete = defaultdict[Folder, dict[Folder, dict[str, CompleteStep]]](dict)
        self._open = defaultdict[Folder, set[Folder]](set)
        self._scored_last: dict[Folder, int] = {}
        self._new_results = Counter[Folder]()

    def note_attempts(self, step: Folder, attempts: Sequence[Attempt]) -> None:
        """Forgets the step's attempts that are gone or superseded."""
        current = {attempt.folder.name for attempt in attempts if not attempt.superseded}
        known = self._complete[step.parent].get(step, {})
        for name in known.keys() - current:
            del known[name]
        (self._open[step.parent].add if attempts else self._open[step.parent].discard)(step)

    def note_outcome(self, status: Status) -> None:
        step = status.attempt.folder.parent
        known = self._complete[step.parent].setdefault(step, {})
        known.pop(status.attempt.folder.name, None)
        if status.phase is Phase.COMPLETE and not status.attempt.superseded:
            known[status.attempt.folder.name] = CompleteStep.of(status, self._settings)
            self._scored_last[step.parent] = int(step.name)

    def note_result(self, name: Folder) -> None:
        self._new_results[name] += 1

    def clean(self, busy: Collection[Folder], *, may_wait: bool) -> None:
        """Cleans the names that have new results.

        Choosing the best looks at every step, so during a backlog we wait for 1% more of them.
        """
        for name, count in list(self._new_results.items()):
            if not may_wait or count > len(self._complete[name]) // 100:
                del self._new_results[name]
                with suppress(OSError):  # the next result tries again
                    self._clean(name, busy)

    def _clean(self, name: Folder, busy: Collection[Folder]) -> None:
        """Cleans a name's steps, but not the one scored last, whose job may be about to read it."""
        complete, still_open = self._complete[name], self._open[name]
        if not (known := [one for of_step in complete.values() for one in of_step.values()]):
            return
        kept = {*steps_to_keep(known, self._keep_last), self._scored_last[name]}
        latest = max(one.order for one in known)
        steps = sorted(still_open.difference(busy), key=step_order)
        statuses = [one for step in steps if int(step.name) not in kept for one in self._read(step)]
        for status in statuses:  # one that another aggregator has only just scored may be the best
            folder = status.attempt.folder
            if not (status.attempt.superseded or folder.name in complete.get(folder.parent, {})):
                kept.add(status.attempt.key[0])
        plan = [*plan_attempts(statuses, latest), *plan_samples(statuses, latest, kept)]
        removals = [one for one in plan if isinstance(one, Removal)]
        carry_out(removals)
        done = {removal.folder for removal in removals}
        left = {
            status.attempt.folder.parent
            for status in statuses
            if not (status.attempt.folder in done or status.record.cleaned or _has_ended(status))
        }
        still_open -= {status.attempt.folder.parent for status in statuses} - left


def _has_ended(status: Status) -> bool:
    """Tells whether an attempt has no numbers, and stays as it is until its files change."""
    return status.phase in (Phase.FAILED, Phase.ABANDONED) and not status.activity.may_be_writing
