"""Finds the start of the random order, where what is done does not depend on how long it took."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from aggregator.metrics.groups import Keys
from writer.format import paths
from writer.format.arrays import Array
from writer.format.records import read_if_valid
from writer.format.resumable import workers
from writer.format.resumable.order import Order
from writer.format.resumable.records import Claim, Page
from writer.storage.folder import Folder

Sightings = Mapping[str, workers.Sighting]


class Share(NamedTuple):
    """The chosen rows, the unit in which every row was drawn, and how many samples were skipped."""

    rows: Array
    units: Keys
    skipped: int

    @property
    def unit_count(self) -> int:
        return len(np.unique(self.units.codes[self.rows]))


def sight_workers(attempt: Folder) -> Sightings:
    """Looks at the workers. One that is silent by its own clock is watched until we can tell."""
    watch = workers.WorkerWatch(attempt)
    seen = watch.look()
    while silent := [
        name
        for name, one in seen.items()
        if one.state == "unknown" and one.age > workers.gone_after(one.heartbeat)
    ]:
        time.sleep(workers.HEARTBEAT_SECONDS / 2)
        seen |= watch.look(silent)
    return seen


def fair_share(attempt: Folder, order: Order, at: Array, draws: int, seen: Sightings) -> Share:
    """Chooses among the rows, whose samples have the positions `at`.

    The workers must have been `seen` before the rows were read, or the last commit of one that has
    just left would pass for a gap.
    """
    is_done, numbers = np.bincount(at, minlength=len(order.ids)) >= draws, order.numbers()
    left = order.with_any(~is_done)
    for given_up in _given_up(attempt / paths.CLAIMS / order.name, left, seen):
        if not len(left) or int(left[0]) not in given_up:
            break
        left = left[np.searchsorted(left, given_up.stop) :]
    is_early = numbers < (left[0] if len(left) else order.count)
    rows = np.flatnonzero((is_early & is_done)[at])
    units = Keys(numbers[at] // order.group, order.count)
    return Share(rows, units, int((is_early & ~is_done).sum()))


def _given_up(pages: Folder, left: Array, seen: Sightings) -> Iterator[range]:
    """Yields the unfinished chunks in order, up to the first that is unclaimed or still held."""
    for start in sorted(int(name) for name in pages.list().folders if paths.is_step(name)):
        folder = pages / str(start)
        if not (page := read_if_valid(folder, paths.PAGE, Page)):
            return
        latest = paths.latest_claims(folder.list().files)
        for first, stop in pairwise(page.bounds):
            if np.searchsorted(left, first) == np.searchsorted(left, stop):
                continue
            file = paths.claim_file(str(first), latest.get(str(first), 0))
            if not (claim := read_if_valid(folder, file, Claim)):
                return
            if not claim.split and (claim.worker not in seen or seen[claim.worker].holds(claim)):
                return
            yield range(first, stop)
