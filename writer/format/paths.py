"""What files and folders are called: `<root>/<name>/<step>/<attempt>/<file>`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal, get_args
from urllib.parse import quote, unquote

ATTEMPT = "attempt.json"
SCORING = ".scoring.json"  # hidden, so that it is no news to other aggregators
ABANDONED = ".abandoned.json"
# Says that removal has begun, after which the attempt's own files no longer tell its state.
REMOVING = ".removing"
METRICS = "metrics.json"
PREDICTIONS = "predictions.parquet"

RecordKind = Literal["start", "progress", "abort", "conflict", "refused", "marker"]

SHARD_PATTERN = r"^rank-(\d{5,9})\.[0-9a-f]+\.\d+\.parquet\Z"
_RECORD = re.compile(rf"rank-(\d{{5,9}})\.({'|'.join(get_args(RecordKind))})\.json", re.ASCII)
_RECEIPT = re.compile(r"\.sent\.\w+\.[0-9a-f]+\.json")
_DRAFT = re.compile(r"\.(.+)\.[0-9a-f]{8}\.tmp")
_STEP = re.compile(r"0|-?[1-9]\d*", re.ASCII)
_UNSAFE_IN_FOLDER = re.compile(r"^\.|[/\\%\x00-\x1f]")


def record_file(rank: int, kind: RecordKind) -> str:
    return f"rank-{rank:05d}.{kind}.json"


def shard_file(rank: int, nonce: str, number: int) -> str:
    return f"rank-{rank:05d}.{nonce}.{number:06d}.parquet"


def receipt_file(sink: str, address: str) -> str:
    return f".sent.{sink}.{address}.json"  # hidden, so that it is no news to a watcher


def shared_file(process: str) -> str:
    """The file by which a job says, in a name's folder, that another job writes there too."""
    return f"shared.{process}.json"


def holds_samples(file: str) -> bool:
    """Tells whether a file is a shard or the merged predictions, or a draft of one."""
    name = draft[1] if (draft := _DRAFT.fullmatch(file)) else file
    return name == PREDICTIONS or rank_of_shard(name) is not None


def is_ours(file: str) -> bool:
    """Tells whether Gatherless writes files of this name, `REMOVING` itself aside."""
    if draft := _DRAFT.fullmatch(file):
        return draft[1] == REMOVING or is_ours(draft[1])
    named = file in (METRICS, SCORING, ABANDONED) or is_attempt([file]) or _RECEIPT.fullmatch(file)
    return bool(named) or holds_samples(file)


def ranks_with(kind: RecordKind, files: Iterable[str]) -> list[int]:
    """The ranks that have left a record of this kind."""
    ending = f".{kind}.json"
    matches = (_RECORD.fullmatch(file) for file in files if file.endswith(ending))
    return sorted(
        int(match[1]) for match in matches if match and match[0] == record_file(int(match[1]), kind)
    )


def rank_of_shard(file: str) -> int | None:
    match = re.match(SHARD_PATTERN, file, re.ASCII)
    return int(match[1]) if match else None


def is_attempt(files: Iterable[str]) -> bool:
    return any(file == ATTEMPT or _RECORD.fullmatch(file) for file in files)


def is_step(folder_name: str) -> bool:
    return _STEP.fullmatch(folder_name) is not None


def to_folder_name(text: str) -> str:
    """`text` as one visible path component, so that `val/coco` is a usable name."""
    return _UNSAFE_IN_FOLDER.sub(lambda m: "%2E" if m[0] == "." else quote(m[0], safe=""), text)


def from_folder_name(folder_name: str) -> str:
    return unquote(folder_name)
