"""Checks that nothing has changed, by doing a few stored samples again before adding any."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, zip_longest

from msgspec.structs import replace

from writer.errors import InputError
from writer.format.columns import DRAW, Role, roles_along
from writer.format.messages import some_of
from writer.format.records import Layout, Shard
from writer.format.resumable.ids import Id
from writer.format.resumable.ledger import read_shard
from writer.format.resumable.order import Order
from writer.format.resumable.records import LockstepPlan
from writer.format.resumable.rows import Rows
from writer.loader.dealing import cut
from writer.resume.evidence import AT_A_TIME, Evidence, Stored, Tally, has_answer, is_named
from writer.resume.worker import Worker, storing

IdBatches = list[list[Id]]

_MOST_SAMPLES = 64
# The samples come from this many stored batches, since neighbours are often alike.
_SPREAD, _SPREAD_IN_LOCKSTEP = 16, 8
_MOST_SHARDS, _ENOUGH_BYTES = 16, 32 << 20
_CONFIRMED_SAMPLES, _CONFIRMING_COPIES = 4, 16


class Recheck:
    """Chooses stored samples to do again, and opens or shuts the worker's gate by the result.

    Where each batch is logged before the next is asked for, it goes on only while there is doubt.
    Otherwise it hands out a fixed schedule, and the worker holds its new rows back meanwhile.
    """

    def __init__(self, worker: Worker, order: Order, batch_size: int, peers: int = 1) -> None:
        self._worker, self._gate, self._order = worker, worker.gate, order
        self._size = 1 if order.is_callers else batch_size
        self._peers = max(peers, len(worker.ledger.authors))
        self._random = random.Random(worker.nonce)
        self._positions: dict[Id, int] = {}
        self._evidence = Evidence({}, None, self._peers)
        self._shards: list[Shard] = []

    def rounds(self) -> Iterator[Iterator[list[int]]]:
        """Yields the batches to do again. Raises `InputError` if their outputs have changed."""
        if self._gate.has_begun and self._gate.is_open:  # in an earlier loop
            return
        with storing(self._worker.attempt):
            self._load(self._choose_shards(), _SPREAD)
        self._gate.begin(evidence := self._evidence)
        for batches in self._stages(evidence) if evidence.stored else ():
            yield iter(self._handed_out(batches))
        self._gate.decide_when_all_are_in()

    def among(self, batches: Iterator[list[int]]) -> Iterator[list[int]]:
        """Yields `batches`, and between them the check's again, whenever too few have come back."""
        gate, copies = self._gate, self._evidence.copies
        for batch in batches:
            yield batch
            if gate.wants_more:
                gate.wants_more = False
                owed = [one for one in self._judged() if len(copies.get(one, ())) < 2]
                yield from self._handed_out(self._schedule(owed, ()))

    def _handed_out(self, batches: IdBatches) -> list[list[int]]:
        self._gate.expect_copies(chain.from_iterable(batches))
        return [*map(self._positions_in, batches)]

    def _positions_in(self, samples: Sequence[Id]) -> list[int]:
        return [self._positions[one] for one in samples]

    def added_to(self, plan: LockstepPlan) -> LockstepPlan:
        """Gives the plan a fixed schedule, since ranks could not agree on when to stop."""
        self._load(self._choose_shards(), _SPREAD_IN_LOCKSTEP)
        judged = self._judged()
        again = [*map(self._positions_in, self._schedule(judged, ()))]
        return replace(plan, again=again, judged=self._positions_in(judged), stored=self._shards)

    def follow(self, plan: LockstepPlan) -> None:
        judged = {self._order.ids[at] for at in plan.judged}
        if self._worker.recheck is False:
            self._evidence = Evidence({}, None, self._peers)
        elif plan.stored != self._shards or not judged <= self._evidence.stored.keys():
            self._load(plan.stored, None, judged)
        self._gate.begin(self._evidence)
        self._gate.expect_copies(self._order.ids[at] for batch in plan.again for at in batch)
        self._gate.decide_when_all_are_in()

    def _stages(self, evidence: Evidence) -> Iterator[IdBatches]:
        gate, samples = self._gate, list(evidence.stored)
        for start in range(0, len(samples), AT_A_TIME):
            group = samples[start : start + AT_A_TIME]
            yield [*cut(group, self._size)]
            if gate.is_waiting:
                yield self._schedule(self._judged(), samples[: start + len(group)], once=group)
                return
            if evidence.shows_no_change():
                return gate.open()
            yield self._regrouped(group)
            if gate.is_waiting:
                yield self._schedule(self._judged(), samples[: start + len(group)])
                return
            if tally := evidence.proof():
                return (yield from self._confirm(evidence, tally, copies=1))
            if evidence.has_enough_pairs(AT_A_TIME) and not evidence.is_suggestive():
                return gate.open()
        if evidence.has_enough_pairs(evidence.scheduled) and (tally := evidence.plain_change()):
            count = min(len(tally.changed), _CONFIRMED_SAMPLES)
            return (
                yield from self._confirm(evidence, tally, copies=-(-_CONFIRMING_COPIES // count))
            )
        return None

    def _confirm(self, evidence: Evidence, tally: Tally, *, copies: int) -> Iterator[IdBatches]:
        """Does some changed samples again in the batches that they had, since that can matter.

        With several `copies`, all must agree too, since so few samples may have agreed by chance.
        """
        samples, name = tally.changed[:_CONFIRMED_SAMPLES], tally.column
        yield self._as_they_were(samples) * copies
        later = [(one, copy) for one in samples for copy in evidence.copies[one][2:]]
        as_stored = sum(
            not evidence.differ(name, one, evidence.stored[one].copy, copy) for one, copy in later
        )
        is_chance = copies > 1 and not evidence.plain_change()
        if 2 * as_stored > len(later) or is_chance:
            self._gate.open()
        else:
            self._gate.refuse(tally)

    def _judged(self) -> list[Id]:
        return list(self._evidence.stored)[: self._evidence.scheduled]

    def _schedule(
        self, judged: Sequence[Id], begun: Collection[Id], once: Sequence[Id] = ()
    ) -> IdBatches:
        """Puts each sample in its stored batch and in another. Those in `once` get the first."""
        fresh = [one for one in judged if one not in begun]
        both = [*self._as_they_were([*once, *fresh]), *self._regrouped(fresh)]
        # A few samples can agree by chance, so they are done more often.
        more = (_CONFIRMING_COPIES - 1) // (2 * max(1, len(self._evidence.stored)))
        return [*both, *self._as_they_were(judged) * 2 * more]

    def _as_they_were(self, samples: Sequence[Id]) -> IdBatches:
        stored = [self._evidence.stored[one].batch for one in samples]
        others = [one for one, batch in zip(samples, stored, strict=True) if not batch]
        whole = dict.fromkeys(tuple(batch) for batch in stored if batch)
        return [*map(list, whole), *cut(others, self._size)]

    def _regrouped(self, samples: Sequence[Id]) -> IdBatches:
        return [*cut(samples[::-1], max(1, min(self._size, len(samples)) * 3 // 8))]

    def _choose_shards(self) -> list[Shard]:
        """Orders the shards that were there at the opening at random, the longer ones first."""
        shards = [] if self._worker.recheck is False else self._worker.shards_to_check()
        return sorted(shards, key=lambda one: self._random.expovariate(max(1, one.rows)))

    def _load(
        self, shards: Sequence[Shard], spread: int | None, only: Collection[Id] | None = None
    ) -> None:
        """Reads shards until they have enough samples, in so many batches, and keeps those."""
        worker, layout = self._worker, self._worker.terms.layout
        if shards and layout and not layout.columns.keys() - {DRAW}:
            worker.say("Only a Mean or a Sum is logged, so only the weights are checked.")
            shards = []
        wanted = max(_MOST_SAMPLES, 4 * self._evidence.fewest_to_refuse + AT_A_TIME)
        batches: list[dict[Id, Stored]] = []
        self._shards = []

        def has_enough(some: Sequence[dict[Id, Stored]]) -> bool:
            return spread is not None and len(some) >= spread and sum(map(len, some)) >= wanted

        for shard in shards if layout else ():
            is_costly = spread and sum(one.bytes for one in self._shards) > _ENOUGH_BYTES
            if has_enough(batches) or (is_costly and sum(map(len, batches)) >= wanted):
                break
            if layout and isinstance(data := read_shard(worker.attempt, shard), bytes):
                found = [*self._batches_in(Rows.decode(data, layout), layout, only, wanted)]
                # A shard with nothing to compare must not use up the limit.
                self._shards += [shard] if found else []
                batches += found
            if len(self._shards) >= _MOST_SHARDS:
                break
        self._random.shuffle(batches)
        count = next((n for n in range(len(batches)) if has_enough(batches[:n])), len(batches))
        # One from each batch, then a second from each, and so on.
        turns = zip_longest(*(batch.items() for batch in batches[:count]))
        chosen = dict(
            [pair for turn in turns for pair in turn if pair][: wanted if spread else None]
        )
        members = {one for stored in chosen.values() for one in stored.batch or ()}
        self._positions = _positions_of(members, self._order.ids)
        stored = {sample: self._if_it_fits(one) for sample, one in chosen.items()}
        columns = _named_columns(worker, layout)
        self._evidence = Evidence(stored, columns, self._peers, one_by_one=self._size == 1)
        if shards and not stored and only is None:
            worker.say(
                "No sample that is done has an answer that can be read, so none is checked. "
                "Either their answers are None, or their files are gone, as after `clean`."
            )

    def _batches_in(
        self, rows: Rows, layout: Layout, only: Collection[Id] | None, most: int
    ) -> Iterator[dict[Id, Stored]]:
        """Yields some samples from each of some batches. An id is known by its draw 0."""
        ids, draws, known = rows.ids, rows.draws, self._worker.allowed or ()
        names = [name for name in layout.columns if name != DRAW]
        constant = {
            name
            for name in names
            if roles_along(name) == {Role.SPARE}
            and (one := rows.columns[name])[1:].equals(one[:-1])
        }
        by_batch = defaultdict[int, list[int]](list)
        for at, batch in enumerate(rows.batches.tolist()):
            by_batch[batch].append(at)
        for places in self._random.sample([*by_batch.values()], len(by_batch))[
            : None if only else most
        ]:
            batch = [one for one in dict.fromkeys(ids[at] for at in places) if one in known]
            firsts = [
                at for at in places if not (draws and draws[at]) and ids[at] in (only or known)
            ]
            copies = {
                ids[at]: rows.one_row(at, names)
                for at in self._random.sample(firsts, min(most, len(firsts)))
            }
            if found := {
                one: Stored(copy, batch, constant)
                for one, copy in copies.items()
                if has_answer(copy)
            }:
                yield found

    def _if_it_fits(self, stored: Stored) -> Stored:
        positions = self._positions_in(stored.batch or ())
        return (
            stored
            if self._order.fits_a_batch(positions, self._size)
            else stored._replace(batch=None)
        )


def _named_columns(worker: Worker, layout: Layout | None) -> Collection[str] | None:
    if isinstance(worker.recheck, bool) or layout is None:
        return None
    if unknown := [n for n in worker.recheck if not any(is_named(c, [n]) for c in layout.columns)]:
        raise InputError(
            f"recheck= names {some_of(unknown)}, but the columns that have a value for each sample "
            f"are {some_of(list(layout.columns), shown=20)}."
        )
    return worker.recheck


def _positions_of(samples: Collection[Id], ids: Sequence[Id]) -> dict[Id, int]:
    if isinstance(ids, range):
        return {one: ids.index(one) for one in samples if isinstance(one, int)}
    return {one: at for at, one in enumerate(ids) if one in samples} if samples else {}
