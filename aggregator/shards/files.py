"""Names the files that only the aggregator writes, and tells ours from the user's."""

from __future__ import annotations

import re

from writer.format import old_versions, paths
from writer.format.records import Record

_RECEIPT = re.compile(r"\.sent\.\w+\.[0-9a-f]+\.json")
_SCORER = re.compile(r"scorer\.[0-9a-f]{16}\.json")
_IN_VERDICTS = re.compile(r"[0-9a-f]{16}\.(?:[0-9a-f]{16}\.json|[0-9a-f]{8}\.parquet)")
_DRAFT = re.compile(r"\.(.+)\.[0-9a-f]{8}\.tmp")


class Receipt(Record, frozen=True, kw_only=True):
    """What a sink has received of one attempt."""

    error: str | None
    metrics: dict[str, float | None]


def receipt_file(sink: str, address: str) -> str:
    return f".sent.{sink}.{address}.json"  # hidden, so that it is no news to a watcher


def is_receipt(file: str) -> bool:
    return _RECEIPT.fullmatch(file) is not None


def scorer_file(scorer: str) -> str:
    return f"scorer.{paths.short_digest(scorer)}.json"


def is_scorer_file(file: str) -> bool:
    return _SCORER.fullmatch(file) is not None


def verdict_table(scorer: str, checksum: str) -> str:
    return f"{paths.short_digest(scorer)}.{checksum}.parquet"


def verdicts_prefix(scorer: str, version: str) -> str:
    """How the names begin of the files that hold one version of a scorer's verdicts."""
    return paths.short_digest(f"{scorer}\n{version}") + "."


def holds_verdicts(file: str) -> bool:
    """Tells whether a file in `VERDICTS` is one of ours, or a draft of one."""
    return bool(_IN_VERDICTS.fullmatch(draft[1] if (draft := _DRAFT.fullmatch(file)) else file))


def holds_samples(file: str) -> bool:
    """Tells whether a file is a shard or the merged predictions, or a draft of one."""
    file = file.removeprefix(f"{paths.SHARDS}/")
    name = draft[1] if (draft := _DRAFT.fullmatch(file)) else file
    return name == paths.PREDICTIONS or paths.is_shard(name)


def is_our_file(file: str) -> bool:
    """Tells whether Gatherless writes files of this name, `REMOVING` itself aside."""
    if draft := _DRAFT.fullmatch(file):
        return draft[1] == paths.REMOVING or is_our_file(draft[1])
    named = (
        file in (paths.METRICS, paths.JOB_METRICS, paths.SCORING, paths.ABANDONED)
        or paths.is_attempt([file])
        or is_receipt(file)
    )
    named = named or bool(old_versions.WORKER_FILE.fullmatch(file) or paths.terms_numbers([file]))
    return named or holds_samples(file) or is_scorer_file(file) or paths.is_reused_file(file)


def rank_of_shard(file: str) -> int | None:
    match = re.match(paths.SHARD_PATTERN, file, re.ASCII)
    return int(match[1]) if match and match[1] else None
