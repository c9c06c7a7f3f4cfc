"""`Writer.remaining`: turns the positions that a worker should do into the loop's batches."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from writer.errors import InputError, WriteError
from writer.format.resumable.records import Id, digest_of
from writer.format.resumable.terms import agree_on
from writer.loader.chosen import ChosenBatches
from writer.loader.indexing import as_index
from writer.resume.ids import checked_ids
from writer.resume.lockstep import lockstep_rounds
from writer.resume.sharing import Round, shared_rounds
from writer.resume.worker import Worker, storing

# A chunk is one batch of the first worker, or several if there would be more claims than this.
_MAX_CHUNKS = 8192


class Launch(NamedTuple):
    """This process's place among ranks that go in lockstep. `id` is the same for all of them."""

    id: str
    rank: int
    world_size: int


class _Source(NamedTuple):
    """The ids by position, and what makes a round's items, each with its ids."""

    ids: Sequence[Id]
    batch_size: int
    run: Callable[[Round], Iterator[tuple[Sequence[Id], Any]]]


def remaining(
    worker: Worker,
    source: Any,
    ids: Any,
    batch_size: int | None,
    launch: Launch | None,
    *,
    wait: bool,
    stall_seconds: float,
) -> Generator[Any, None, None]:
    """Checks the arguments against the terms at once, and returns the loop's iterator."""
    data = sys.modules.get("torch.utils.data")
    if data and isinstance(source, data.DataLoader):
        if batch_size is not None:
            raise InputError("A DataLoader has its own batch size, so leave batch_size= out.")
        found = _from_loader(source, ids, worker.terms.size)
    elif ids is not None:
        raise InputError("ids= names a DataLoader's samples. Without one, pass the ids first.")
    else:
        found = _from_ids(checked_ids(source, worker.terms.size), batch_size or 1)
    batches = -(-len(found.ids) // found.batch_size)
    chunk = found.batch_size * max(1, -(-batches // _MAX_CHUNKS))
    with storing(worker.attempt):
        ours = replace(worker.terms, ids=digest_of(sorted(found.ids)), chunk=chunk)
        worker.terms = agree_on(worker.attempt, ours)
    worker.allowed, worker.fillers, worker.stall_seconds = (
        frozenset(found.ids),
        set(),
        stall_seconds,
    )
    shared = worker, found.ids, digest_of(found.ids), found.batch_size
    rounds = lockstep_rounds(*shared, *launch) if launch else shared_rounds(*shared, wait=wait)
    return _loop(worker, found, rounds)


def _loop(worker: Worker, source: _Source, rounds: Iterator[Round]) -> Generator[Any, None, None]:
    def noted(batches: Round, unseen: set[Id]) -> Round:
        for batch in batches:
            unseen.update(source.ids[at] for at in batch)
            worker.hand_out(())
            yield batch

    try:
        for batches in rounds:
            unseen: set[Id] = set()
            worker.expect_progress()
            for ids, item in source.run(noted(batches, unseen)):
                if not worker.is_open:
                    raise InputError(
                        "The Writer was closed before the loop over remaining() ended."
                    )
                unseen.difference_update(ids)
                worker.hand_out(ids)
                yield item
            worker.hand_out(unseen)  # a collate function dropped them, and would again
    except BaseException:  # a `break` too
        if worker.is_open:
            with suppress(WriteError):  # `close` reports that
                worker.flusher.flush()
            worker.heartbeat.release()
        raise


def _from_ids(ids: Sequence[Id], batch_size: int) -> _Source:
    def run(batches: Round) -> Iterator[tuple[Sequence[Id], Any]]:
        for positions in batches:
            chosen = [ids[at] for at in positions]
            yield chosen, chosen

    return _Source(ids, batch_size, run)


def _from_loader(loader: Any, ids: Any, size: int) -> _Source:
    chosen = ChosenBatches(loader)
    if ids is not None and hasattr(ids, "__len__") and len(ids) != len(loader.dataset):
        raise InputError(
            f"ids= has {len(ids):,} ids, but the dataset has {len(loader.dataset):,} samples. "
            "Give one for each position."
        )
    id_at = None if ids is None else checked_ids(ids, len(loader.dataset))
    keys = checked_ids(chosen.keys, size)

    def ids_of(found: Sequence[Any]) -> Sequence[Id]:
        return found if id_at is None else [id_at[key] for key in found]

    def run(batches: Round) -> Iterator[tuple[Sequence[Id], Any]]:
        for index, batch in chosen.load([keys[at] for at in positions] for positions in batches):
            found = ids_of(index.tolist() if hasattr(index, "tolist") else index)
            yield found, (index if id_at is None else as_index(list(found)), batch)

    return _Source(ids_of(keys), chosen.batch_size, run)
