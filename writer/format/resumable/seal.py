"""Fixes, once, the shards that count, so that a late worker cannot change a published number."""

from __future__ import annotations

import secrets
from collections import Counter
from contextlib import suppress
from functools import partial, reduce
from itertools import islice

from writer.errors import EvaluationFailed, WriteError
from writer.format import paths
from writer.format.records import encode_record, read_record
from writer.format.result import identity_of
from writer.format.resumable.ledger import Ledger
from writer.format.resumable.records import Resumable, Seal, SealedWorker, Terms, read_each
from writer.format.resumable.terms import join_terms
from writer.format.resumable.workers import WorkerWatch
from writer.storage.folder import Folder
from writer.storage.local_store import has_hard_links

# Merged shards that are left after this many stay until `clean` removes the samples.
_MOST_TO_TIDY = 1000


def is_covered(ledger: Ledger, terms: Terms) -> bool:
    """Tells whether every sample is done. Too many count too, and then fail with the reason."""
    if terms.ids is None or len(ledger.done) != terms.size:
        return len(ledger.done) >= terms.size
    return ledger.done.digest(like=terms.ids) == terms.ids


def seal(ledger: Ledger, terms: Terms) -> bool:
    """Seals the evaluation if every sample is in an intact shard, and tells whether it is sealed.

    Damaged shards stop counting. Raises `OSError`.
    """
    attempt = ledger.attempt
    # Before the records are read, so that no worker deletes a shard that they list.
    with suppress(FileExistsError):
        (attempt / paths.LEASES).create(paths.SEALING, encode_record(Resumable()))
    require_create_once(attempt)
    ledger.refresh()
    if ledger.is_sealed:
        return True
    ledger.verify(record_damage=True)
    if not is_covered(ledger, terms):
        return False
    with suppress(FileExistsError):  # another process was first, and its list holds
        attempt.create(paths.SEAL, encode_record(draft_seal(ledger, terms)))
        _delete_merged_shards(ledger)
    ledger.files = [*ledger.files, paths.SEAL]
    return True


def require_create_once(attempt: Folder) -> None:
    """Raises `OSError` where two processes could both think that they had created a file."""
    if not (attempt.is_in_bucket or has_hard_links(attempt.path)):
        raise WriteError(
            f"resume= cannot use {attempt.path}: this file system has no hard links, so workers "
            "could not agree on which rows count. If it is a mounted bucket, give the root as its "
            "URL, such as s3://bucket/path, gs://bucket/path or az://container/path. Otherwise "
            "use a local disk or NFS."
        )


def _delete_merged_shards(ledger: Ledger) -> None:
    merged = (
        paths.worker_shard(worker, number)
        for (worker, last), entry in ledger.shards.items()
        for number in range(entry.first, last)
    )
    with suppress(OSError):
        if any(last > entry.first for (_, last), entry in ledger.shards.items()):
            there = set((ledger.attempt / paths.SHARDS).list().files)
            files = (file for file in merged if file.partition("/")[2] in there)
            read_each(ledger.attempt, ledger.attempt.delete, islice(files, _MOST_TO_TIDY))


def draft_seal(ledger: Ledger, terms: Terms) -> Seal:
    """Lists the shards that count at this moment. Raises `InputError` if they disagree."""
    by_worker = ledger.shards_by_worker()
    # Only what was committed says what the columns are.
    authors = [ledger.authors[worker] for worker in by_worker]
    # A job may be corrected between runs, so the worker that opened last says what to compute.
    newest = max(authors, key=lambda author: author.after, default=None)
    bare = Terms(key=terms.key, size=terms.size, draws=terms.draws, ids=terms.ids)
    seen = WorkerWatch(ledger.attempt).look()
    beats = {worker: one.heartbeat for worker, one in seen.items() if one.heartbeat}
    begun = {worker: beat.samples + beat.in_hand for worker, beat in beats.items()}
    committed, logged = ledger.count_by_worker(), Counter[str]()
    for worker in beats.keys() | by_worker.keys():
        team = beats[worker].team if worker in beats else worker
        logged[team] = max(logged[team], committed[worker], begun.get(worker, 0))
    committed_twice = committed.total() - len(ledger.done)
    return Seal(
        identity=identity_of(ledger.attempt),
        nonce=secrets.token_hex(6),
        terms=reduce(partial(join_terms, ledger.attempt), (one.terms for one in authors), bare),
        metrics=newest.metrics if newest else [],
        meta=ledger.meta,
        workers=[
            SealedWorker(
                worker,
                ledger.authors[worker].host,
                shards,
                beats[worker].elapsed_seconds if worker in beats else 0.0,
            )
            for worker, shards in by_worker.items()
        ],
        took_part=len(by_worker.keys() | {worker for worker in begun if begun[worker]}),
        redone=max(
            0, logged.total() - terms.size if is_covered(ledger, terms) else committed_twice
        ),
    )


def read_seal(attempt: Folder) -> Seal:
    """Reads and verifies the seal. Raises `OSError` or `EvaluationFailed`."""
    found = read_record(attempt, paths.SEAL, Seal)
    if found.identity != identity_of(attempt):
        raise EvaluationFailed(
            f"{attempt.path_of(paths.SEAL)} does not belong there: it was written for "
            f"{'/'.join(map(str, found.identity))}. Move or copy whole roots only."
        )
    return found
