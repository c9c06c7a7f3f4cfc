"""Fixes, once, the shards that count, so that a late worker cannot change a published number."""

from __future__ import annotations

import secrets
from collections import Counter
from contextlib import suppress
from functools import partial, reduce

from writer.errors import EvaluationFailed
from writer.format import paths
from writer.format.records import encode_record, read_record
from writer.format.result import identity_of
from writer.format.resumable.ledger import Ledger
from writer.format.resumable.records import Commit, Seal, SealedWorker, Terms, digest_of
from writer.format.resumable.terms import join_terms
from writer.format.resumable.workers import WorkerWatch
from writer.format.storage import Folder


def is_covered(ledger: Ledger, terms: Terms) -> bool:
    """Tells whether every sample is done. Too many count too, and then fail with the reason."""
    if terms.ids is None or len(ledger.done) != terms.size:
        return len(ledger.done) >= terms.size
    return digest_of(sorted(ledger.done)) == terms.ids


def seal_if_complete(ledger: Ledger, terms: Terms) -> bool:
    """Seals the evaluation if every sample is in an intact shard, and tells whether it is sealed.

    Damaged shards stop counting. Raises `OSError`.
    """
    ledger.refresh()
    if ledger.is_sealed:
        return True
    if not is_covered(ledger, terms):
        return False
    if not ledger.verify(record_damage=True) and not is_covered(ledger, terms):
        return False
    with suppress(FileExistsError):  # another process was first, and its list holds
        ledger.attempt.create(paths.SEAL, encode_record(draft_seal(ledger, terms)))
    ledger.files = [*ledger.files, paths.SEAL]
    return True


def draft_seal(ledger: Ledger, terms: Terms) -> Seal:
    """Lists the commits that count at this moment. Raises `InputError` if they disagree."""
    by_worker: dict[str, list[Commit]] = {}
    for key in sorted(ledger.commits):
        by_worker.setdefault(key[0], []).append(ledger.commits[key])
    # Only what was committed says what the columns are. A worker's last commit says the most.
    last = [commits[-1] for commits in by_worker.values()]
    # A job may be corrected between runs, so the worker that opened last says what to compute.
    newest = sorted(last, key=lambda commit: -commit.after)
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
        terms=reduce(partial(join_terms, ledger.attempt), (one.terms for one in last), bare),
        metrics=newest[0].metrics if newest else [],
        meta=next((commit.meta for commit in newest if commit.meta is not None), None),
        workers=[
            SealedWorker(
                worker,
                commits[0].host,
                [commit.shard for commit in commits],
                beats[worker].elapsed_seconds if worker in beats else 0.0,
            )
            for worker, commits in by_worker.items()
        ],
        took_part=len(by_worker.keys() | {worker for worker in begun if begun[worker]}),
        redone=max(
            0, logged.total() - terms.size if is_covered(ledger, terms) else committed_twice
        ),
    )


def read_seal(attempt: Folder) -> Seal:
    """Reads and verifies the seal. Raises `OSError` or `EvaluationFailed`."""
    seal = read_record(attempt, paths.SEAL, Seal)
    if seal.identity != identity_of(attempt):
        raise EvaluationFailed(
            f"{attempt.path_of(paths.SEAL)} does not belong there: it was written for "
            f"{'/'.join(map(str, seal.identity))}. Move or copy whole roots only."
        )
    return seal
