"""`Writer.remaining`: turns the positions that a worker should do into the loop's batches."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from msgspec.structs import replace

from writer.errors import InputError, WriteError
from writer.format.messages import some_of
from writer.format.resumable.ids import Id, IdSet
from writer.format.resumable.order import Order, checked_batches
from writer.format.resumable.terms import agree_on
from writer.loader.chosen import Chosen, Sampling, sampling_of
from writer.loader.copies import innermost, with_changes
from writer.loader.indexing import as_index, indexed
from writer.resume.ids import checked_ids
from writer.resume.lockstep import lockstep_rounds, next_launch
from writer.resume.recheck import Recheck
from writer.resume.sharing import Round, shared_rounds
from writer.resume.worker import Worker, storing

# Loads a round's batches of positions, and yields each one's ids with what the loop gets.
_Load = Callable[[Round], Iterator[tuple[Sequence[Id], Any]]]


def remaining(
    worker: Worker,
    source: Any,
    ids: Any,
    batch_size: int | None,
    batches: Any,
    *,
    lockstep: bool,
    wait: bool,
    stall_seconds: float,
) -> Generator[Any, None, None]:
    """Checks the arguments against the terms at once, and returns the loop's iterator."""
    found, load = _read_source(source, ids, batch_size, batches, worker.terms.size)
    terms, ids, batch_size = worker.terms, found.keys, found.batch_size or 1
    own = None if found.batches is None else checked_batches(found.batches, terms.size)
    launch = next_launch(worker) if lockstep else None
    allowed = IdSet.of(ids)
    _require_reused_among(worker, allowed, ids)
    with storing(worker.attempt):
        ours = replace(terms, ids=allowed.digest(like=terms.ids), chunk=None if own else batch_size)
        worker.terms = terms = agree_on(worker.attempt, ours)
    worker.allowed, worker.stall_seconds = allowed, stall_seconds
    # Workers that share the batches cut them as the first did, and then again to their own size.
    cut_to = batch_size if launch else terms.chunk or 1
    order = Order(ids, terms.ids or "", cut_to, shuffle=found.shuffles, batches=own)
    if not worker.ledger.is_sealed:
        with storing(worker.attempt):
            order.store(worker.attempt)
    if launch:
        return _loop(worker, ids, load, lockstep_rounds(worker, order, batch_size, launch))
    check = Recheck(worker, order, batch_size)
    shared = map(check.among, shared_rounds(worker, order, batch_size, wait=wait))
    return _loop(worker, ids, load, chain(check.rounds(), shared))


def _require_reused_among(worker: Worker, allowed: IdSet, ids: Sequence[Id]) -> None:
    done = worker.ledger.done
    if worker.ledger.unchecked and done.mask(ids).sum() < len(done):
        strays = [one for one in done if one not in allowed]
        raise InputError(
            f"reuse= has the ids {some_of(strays)}, which remaining() was not given. The data may "
            "have grown since, but it must keep every sample."
        )


def _loop(
    worker: Worker, ids: Sequence[Id], load: _Load, rounds: Iterator[Round]
) -> Generator[Any, None, None]:
    def noted(batches: Round, unseen: set[Id]) -> Round:
        for batch in batches:
            unseen.update(ids[at] for at in batch)
            worker.hand_out(())
            yield batch

    try:
        for batches in rounds:
            unseen: set[Id] = set()
            worker.expect_progress()
            for loaded, item in load(noted(batches, unseen)):
                worker.gate.raise_if_refused()
                unseen.difference_update(loaded)
                worker.hand_out(loaded)
                yield item
            worker.hand_out(unseen)  # a collate function dropped them, and would again
    except BaseException:  # a `break` too
        if worker.is_open:
            with suppress(WriteError):  # `close` reports that
                worker.flusher.flush()
            worker.heartbeat.release()
        raise


def _read_source(
    source: Any, ids: Any, batch_size: int | None, batches: Any, size: int
) -> tuple[Sampling, _Load]:
    data = sys.modules.get("torch.utils.data")
    if batch_size is not None and batches is not None:
        raise InputError("Give remaining() either batch_size= or batches=.")
    if data and isinstance(innermost(source), data.DataLoader):
        if batch_size is not None:
            raise InputError("A DataLoader has its own batch size, so leave batch_size= out.")
        return _from_loader(source, ids, batches, size)
    if ids is not None:
        raise InputError("ids= names a DataLoader's samples. Without one, pass the ids first.")
    listed = checked_ids(source, size)

    def run(chosen: Round) -> Iterator[tuple[Sequence[Id], Any]]:
        for positions in chosen:
            batch = [listed[at] for at in positions]
            yield batch, batch

    return Sampling(listed, batch_size, batches), run


def _from_loader(loader: Any, ids: Any, batches: Any, size: int) -> tuple[Sampling, _Load]:
    from torch.utils.data import IterableDataset

    if isinstance(loader.dataset, IterableDataset):
        raise InputError(
            "An iterable dataset has no positions, so remaining() cannot choose among them. "
            "Loop over it yourself, and skip the samples whose ids are in writer.done."
        )
    if "base_dataloader" in vars(loader):
        raise InputError(
            "A loader that Accelerate has prepared splits the data itself. Give remaining() "
            "the loader from before prepare(), and move each batch to the device yourself."
        )
    chosen = Chosen((), loader.batch_sampler is not None)
    if batches is not None and not chosen.collates:
        raise InputError("batches= needs a loader that collates. Give it any batch_size.")
    given = Sampling(range(len(loader.dataset)), None, batches)
    sampling = sampling_of(loader) if batches is None else given
    fed = with_changes(indexed(loader, keep_batches=True), chosen)
    if ids is not None and hasattr(ids, "__len__") and len(ids) != len(loader.dataset):
        raise InputError(
            f"ids= has {len(ids):,} ids, but the dataset has {len(loader.dataset):,} samples. "
            "Give one for each position."
        )
    id_at = None if ids is None else checked_ids(ids, len(loader.dataset))
    keys = checked_ids(sampling.keys, size)

    def ids_of(found: Sequence[Any]) -> Sequence[Id]:
        return found if id_at is None else [id_at[key] for key in found]

    def run(wanted: Round) -> Iterator[tuple[Sequence[Id], Any]]:
        chosen.batches = ([keys[at] for at in positions] for positions in wanted)
        for index, batch in fed:
            found = ids_of(index.tolist() if hasattr(index, "tolist") else index)
            yield found, (as_index(found), batch)  # on the CPU, even if Fabric has moved the batch

    return sampling._replace(keys=ids_of(keys)), run
