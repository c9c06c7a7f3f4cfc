"""Shares out chunks of ids among workers, by records that are each created once.

A claim is only a hint. If two workers do one chunk, time is lost and nothing else. Taking a chunk
over creates its next generation, so only one worker does.
"""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace

from writer.errors import EvaluationFailed
from writer.format import paths
from writer.format.records import encode_record, read_record
from writer.format.resumable.records import Claim, Id, read_each
from writer.format.resumable.workers import WorkerWatch
from writer.format.storage import Folder
from writer.resume.worker import Worker

# After this many deaths a chunk's ids are tried one by one, to find the sample that causes them.
_SPLIT_AFTER_DEATHS = 2
_MISSES_BEFORE_LISTING = 2


@dataclass(frozen=True)
class Unit:
    """A chunk or one id that can be claimed, at the generation that its next claim would have."""

    name: str
    positions: Sequence[int]
    is_single: bool = False
    generation: int = 0
    deaths: int = 0


@dataclass
class Survey:
    """The unfinished units that we may take, and whether others are held or not yet judged."""

    free: list[Unit] = field(default_factory=list)
    some_held: bool = False
    some_unknown: bool = False


class Claims:
    """One worker's view of the claims on `ids`, in the order that `order` identifies."""

    def __init__(self, worker: Worker, ids: Sequence[Id], order: str, chunk: int) -> None:
        self._worker, self._ids, self._chunk = worker, ids, chunk
        self._prefix = f"{order}-{chunk}"
        self._chunks, self._singles = worker.attempt / paths.CLAIMS, worker.attempt / paths.SUSPECTS
        self.watch = WorkerWatch(worker.attempt)
        self._read: dict[str, Claim] = {}
        self._unfinished: Sequence[int] = ()
        self._losses: int | None = None
        # Ours alone, since users seed the global one, and alike on every worker.
        self._random = random.Random(worker.nonce)

    def claim_unclaimed(self) -> Iterator[tuple[int, list[int]]]:
        """Claims chunks in a row, jumping on when one is taken. Yields the epoch and positions.

        It ends when the worker gives up its claims, since it runs ahead of the loop.
        """
        epoch = self._worker.heartbeat.epoch
        self.watch.look()  # so that earlier workers' silence is timed while we work
        free, at, misses = self._unclaimed(self._unfinished_chunks()), 0, 0
        while free and self._worker.is_open and epoch == self._worker.heartbeat.epoch:
            unit = self._unit(free.pop(at % len(free)))
            at %= len(free) + 1
            if self._create(unit, epoch):
                misses = 0
                yield epoch, self.undone(unit.positions)
                continue
            if (misses := misses + 1) >= _MISSES_BEFORE_LISTING:
                free, misses = self._unclaimed(free), 0
            at = self._random.randrange(len(free) or 1)

    def survey(self, in_hand: Set[Id]) -> Survey:
        """Finds out who holds each unfinished unit. Ids `in_hand` are not offered again."""
        claimed = self._latest(self._chunks, [self._unit(n) for n in self._unfinished_chunks()])
        singles = [
            Unit(f"{self._prefix}-{position}", [position], is_single=True)
            for unit, claim in claimed
            if claim and claim.split
            for position in self.undone(unit.positions)
        ]
        claimed = [(unit, claim) for unit, claim in claimed if not (claim and claim.split)]
        claimed += self._latest(self._singles, singles) if singles else []
        holders = {claim.worker for _, claim in claimed if claim} - {self._worker.nonce}
        sightings, survey = self.watch.look(holders), Survey()
        for unit, claim in claimed:
            wanted = [at for at in self.undone(unit.positions) if self._ids[at] not in in_hand]
            sighting = sightings.get(claim.worker) if claim else None
            if claim and sighting and sighting.holds(claim):
                survey.some_held = True
                survey.some_unknown |= sighting.state == "unknown"
            elif wanted:
                deaths = claim.deaths + bool(sighting and sighting.died_on(claim)) if claim else 0
                survey.free.append(Unit(unit.name, wanted, unit.is_single, unit.generation, deaths))
        self._random.shuffle(survey.free)
        survey.free.sort(key=lambda unit: (unit.is_single, unit.deaths))
        return survey

    def take(self, unit: Unit) -> list[int]:
        """Claims a unit. Returns the positions to do, or none if it was lost or split."""
        positions = self.undone(unit.positions)
        split = not unit.is_single and unit.deaths >= _SPLIT_AFTER_DEATHS
        is_ours = bool(positions) and self._create(unit, self._worker.heartbeat.epoch, split=split)
        return positions if is_ours and not split else []

    def undone(self, positions: Sequence[int]) -> list[int]:
        done = self._worker.ledger.done
        return [at for at in positions if self._ids[at] not in done]

    def _unit(self, number: int) -> Unit:
        start = number * self._chunk
        return Unit(
            f"{self._prefix}-{number}", range(start, min(start + self._chunk, len(self._ids)))
        )

    def _unfinished_chunks(self) -> list[int]:
        if self._losses != self._worker.ledger.losses:
            self._losses = self._worker.ledger.losses
            self._unfinished = range(-(-len(self._ids) // self._chunk))
        done, ids, size = self._worker.ledger.done, self._ids, self._chunk
        self._unfinished = [
            n for n in self._unfinished if not done.issuperset(ids[n * size : (n + 1) * size])
        ]
        return list(self._unfinished)

    def _unclaimed(self, numbers: Sequence[int]) -> list[int]:
        claimed = paths.latest_claims(self._chunks.list().files)
        return [number for number in numbers if f"{self._prefix}-{number}" not in claimed]

    def _latest(self, folder: Folder, units: Sequence[Unit]) -> list[tuple[Unit, Claim | None]]:
        """Pairs each unit with its latest claim, or with None if that is absent or damaged."""
        latest = paths.latest_claims(folder.list().files)

        def read(unit: Unit) -> tuple[Unit, Claim | None]:
            if unit.name not in latest:
                return unit, None
            file = paths.claim_file(unit.name, latest[unit.name])
            path, generation = folder.path_of(file), latest[unit.name] + 1
            try:
                self._read[path] = self._read.get(path) or read_record(folder, file, Claim)
            except FileNotFoundError:  # if it is only late, taking its very place will fail
                generation -= 1
            except (OSError, EvaluationFailed):
                pass
            return replace(unit, generation=generation), self._read.get(path)

        return read_each(folder, read, units)

    def _create(self, unit: Unit, epoch: int, *, split: bool = False) -> bool:
        claim = Claim(
            worker=self._worker.nonce,
            epoch=epoch,
            deaths=unit.deaths,
            split=split,
            id=self._ids[unit.positions[0]] if unit.is_single else None,
        )
        folder = self._singles if unit.is_single else self._chunks
        try:
            folder.create(paths.claim_file(unit.name, unit.generation), encode_record(claim))
        except FileExistsError:
            return False
        return True
