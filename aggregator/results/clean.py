"""Decides what `clean` and `--keep-last` remove. Nothing finished goes unless it is asked for."""

from __future__ import annotations

import math
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from aggregator.results.leading import Contenders, best_step, contenders_of
from aggregator.results.removal import Removal, our_files
from aggregator.results.status import Phase, Status
from aggregator.settings import Settings
from aggregator.shards.files import Receipt, holds_samples, is_receipt
from aggregator.verdicts.reporting import is_owed_a_retry
from writer.format import paths
from writer.format.progress import explain_withdrawal, has_all_rows
from writer.format.records import read_if_valid
from writer.format.result import read_published
from writer.format.standing import Key
from writer.storage.folder import Folder

_HAS_THE_ERROR = "it has the error that its step ended with. To clear that, delete this folder."


class Kept(NamedTuple):
    """An attempt that is not removed, and the reason to show to the user."""

    folder: Folder
    why: str


class CompleteStep(NamedTuple):
    """What `--keep-last` needs to know of a complete evaluation that is not superseded."""

    step: int
    order: float
    contenders: Contenders

    @staticmethod
    def of(status: Status, settings: Settings) -> CompleteStep:
        attempt = status.attempt
        return CompleteStep(
            attempt.key[0], attempt.place.order, contenders_of(status.result(), settings)
        )


def steps_to_keep(steps: Iterable[CompleteStep], keep_last: int) -> dict[int, str | None]:
    """Chooses the steps of one name that keep their samples. The best one has its reason."""
    by_step = sorted(steps, key=lambda one: one.step)
    by_order = sorted(by_step, key=lambda one: one.order)
    start = max(0, len(by_step) - keep_last)
    kept: dict[int, str | None] = {one.step: None for one in by_step[start:] + by_order[start:]}
    if best := best_step([one.contenders for one in by_step]):
        kept.setdefault(by_step[best[0]].step, f"it is the best by {best[1]}")
    return kept


def plan_cleaning(
    statuses: Sequence[Status],
    keep_last: int | None = None,
    *,
    superseded: bool = False,
    resumable: bool = False,
) -> Iterator[Removal | Kept]:
    """Decides what can go. `statuses` are in order of run, name, step and age, and timed."""
    for _, group in groupby(statuses, lambda status: status.attempt.folder.parent.parent):
        of_name = list(group)
        complete = [one for one in of_name if one.phase is Phase.COMPLETE]
        current = [one for one in complete if not one.attempt.superseded]
        latest = max((one.attempt.place.order for one in current), default=-math.inf)
        whole = list(plan_attempts(of_name, latest, superseded=superseded, resumable=resumable))
        yield from whole
        if keep_last is not None:
            gone = {one.folder for one in whole if isinstance(one, Removal)}
            kept = steps_to_keep((CompleteStep.of(one, Settings()) for one in current), keep_last)
            left = [one for one in of_name if one.attempt.folder not in gone]
            yield from plan_samples(left, latest, kept)
            for one in current:
                if not one.record.cleaned and (why := kept.get(one.attempt.key[0])):
                    yield Kept(one.attempt.folder, f"{why}.")


def plan_attempts(
    statuses: Sequence[Status], latest: float, *, superseded: bool = False, resumable: bool = False
) -> Iterator[Removal | Kept]:
    """Decides which attempts of one name go whole. `latest` is the order of its newest result."""
    unsettled, going = _unsettled_steps(statuses, latest), dict[Key, Removal]()
    for status in statuses:
        attempt, folder = status.attempt, status.attempt.folder
        if paths.REMOVING in _hidden_files(folder):  # an earlier `clean` was cut short
            going[attempt.key] = Removal(folder, "unfinished", our_files(folder))
        elif _has_finished(status):
            if not attempt.superseded:
                if status.phase is Phase.FAILED:
                    yield Kept(folder, _HAS_THE_ERROR)
            elif not superseded:
                yield Kept(folder, "it has finished, and is superseded. --superseded removes it.")
            elif attempt.key[0] in unsettled:
                yield Kept(folder, "what supersedes it has no result.")
            elif why := _why_in_use(status) or _why_a_sink_needs_it(status):
                yield Kept(folder, why)
            else:
                going[attempt.key] = Removal(folder, "superseded", our_files(folder))
        elif attempt.can_be_resumed and not (resumable and status.phase is Phase.ABANDONED):
            why = "--resumable removes it once it has been silent for --stale-after."
            yield Kept(folder, f"it can be resumed. {why}")
        elif _is_given_up(status):
            going[attempt.key] = Removal(folder, "unfinished", our_files(folder))
        elif status.phase is Phase.FAILED and not attempt.superseded:
            yield Kept(folder, _HAS_THE_ERROR)
    safe = _safe_to_remove(statuses, going)
    for key, removal in going.items():
        why = "without it, a superseded attempt would pass for a current one."
        yield removal if key in safe else Kept(removal.folder, why)


def plan_samples(
    statuses: Sequence[Status], latest: float, kept: Container[int]
) -> Iterator[Removal | Kept]:
    """Decides which attempts of one name lose their samples: those whose steps are not `kept`."""
    unsettled = _unsettled_steps(statuses, latest)
    for status in statuses:
        folder, step = status.attempt.folder, status.attempt.key[0]
        if status.phase is not Phase.COMPLETE or step in kept or step in unsettled:
            continue
        files = list(filter(holds_samples, our_files(folder)))
        if not status.record.cleaned and (why := _why_in_use(status, waits_for_retry=True)):
            yield Kept(folder, why)
        elif files or not status.record.cleaned:
            yield Removal(folder, "old", files)


def _unsettled_steps(statuses: Sequence[Status], latest: float) -> set[int]:
    """Finds the steps whose newest attempts have no result yet. Older results must stay there."""
    complete = {status.attempt.key for status in statuses if status.phase is Phase.COMPLETE}
    unsettled = set()
    for attempt in (status.attempt for status in statuses):
        step = attempt.key[0]
        current = attempt.standings.current(step) if attempt.standings else []
        is_waiting = attempt.is_cut_off and attempt.place.order > latest
        if is_waiting or any((step, name) not in complete for name in current):
            unsettled.add(step)
    return unsettled


def _has_finished(status: Status) -> bool:
    """Tells whether an attempt ever had all its rows, whatever has become of it since."""
    folder, files = status.attempt.folder, status.attempt.files
    if status.phase in (Phase.COMPLETE, Phase.COMMITTED) or explain_withdrawal(files):
        return True
    published = read_published(folder)
    had_numbers = paths.METRICS in files and not (published and published.state == "failed")
    return had_numbers or has_all_rows(folder, files)


def _is_given_up(status: Status) -> bool:
    """Tells whether an unfinished attempt has ended. A current one that failed keeps its error."""
    is_replaced = status.phase is Phase.FAILED and status.attempt.superseded
    return (status.phase is Phase.ABANDONED or is_replaced) and not status.activity.may_be_writing


def _why_in_use(status: Status, *, waits_for_retry: bool = False) -> str | None:
    if paths.SCORING in _hidden_files(status.attempt.folder):
        return f"it is being scored. If no aggregator is running, delete its {paths.SCORING}."
    if status.record.predictions_file == "pending":
        return "its predictions are being written. If no aggregator is running, run one."
    if waits_for_retry and status.evaluation and is_owed_a_retry(status.evaluation):
        return "a scorer still owes it verdicts. Run the aggregator with that scorer again."
    return None


def _why_a_sink_needs_it(status: Status) -> str | None:
    folder = status.attempt.folder
    files = filter(is_receipt, _hidden_files(folder)) if status.attempt.is_cut_off else ()
    for receipt in filter(None, (read_if_valid(folder, file, Receipt) for file in files)):
        if any(value is not None for value in receipt.metrics.values()):
            return (
                "a sink still shows its numbers. Run `aggregator watch` with that sink to take "
                "them back, or delete its .sent.* files."
            )
    return None


def _safe_to_remove(statuses: Sequence[Status], going: Collection[Key]) -> Collection[Key]:
    """Picks those of `going` whose removal makes no superseded attempt look current."""
    if not going or (standings := statuses[0].attempt.standings) is None:
        return going
    current = standings.all_current()

    def changes_nothing(keys: Collection[Key]) -> bool:
        return standings.without(keys).all_current() == current.difference(keys)

    if changes_nothing(going):
        return going
    safe: set[Key] = set()
    for key in reversed(list(going)):  # the lowest steps are those that show what was redone
        if changes_nothing(safe | {key}):
            safe.add(key)
    return safe


def _hidden_files(folder: Folder) -> list[str]:
    return folder.store.list(folder.path)[1]
