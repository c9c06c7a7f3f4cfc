"""Counts the samples that the workers of an unsealed attempt have committed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aggregator.directory.discovery import Attempt
from writer.format.resumable.ledger import Ledger
from writer.format.resumable.seal import is_covered
from writer.format.resumable.suspects import explain_suspects
from writer.format.resumable.terms import terms_of
from writer.format.resumable.workers import Sighting


@dataclass(frozen=True)
class Tally:
    """What `records` commit records add up to. It holds no ids, so it stays small."""

    done: int
    size: int | None
    key: Any
    is_covered: bool
    by_worker: Counter[str]
    records: int
    suspects: str | None


def count_commits(attempt: Attempt, seen: Mapping[str, Sighting]) -> Tally:
    """Reads every commit record. Raises `OSError` or `EvaluationFailed`."""
    ledger = Ledger(attempt.folder)
    ledger.refresh(attempt.files)
    terms = terms_of(ledger)
    return Tally(
        len(ledger.done),
        terms.size if terms else None,
        terms.key if terms else None,
        # A stream's workers may have more ids to come, so only they can say that it has ended.
        bool(terms and terms.ids and is_covered(ledger, terms)),
        ledger.count_by_worker(),
        ledger.record_count,
        explain_suspects(attempt.folder, ledger.done, seen),
    )
