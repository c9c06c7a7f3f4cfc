"""What files and folders are called: `<root>/<name>/<step>/<attempt>/<file>`."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, get_args
from urllib.parse import quote, unquote

ATTEMPT = "attempt.json"
LATEST = ".latest.json"  # in a name's folder: the highest sequence number that it has given out
SCORING = ".scoring.json"  # hidden, so that it is no news to other aggregators
ABANDONED = ".abandoned.json"
# Says that removal has begun, after which the attempt's own files no longer tell its state.
REMOVING = ".removing"
METRICS = "metrics.json"
JOB_METRICS = ".job-metrics.json"  # the result as the job's own aggregator published it
PREDICTIONS = "predictions.parquet"
VERDICTS = ".verdicts"  # a folder, hidden so that `watch` does not list it
# In a bucket, a root has this folder. One above it has it too if a watcher has asked for that.
NOTICES, NOTICES_WANTED = ".notices", "wanted.json"

# A resumable attempt has these too. Workers write only in its folders, which `watch` does not list.
SEAL = "seal.json"
SHARDS, COMMITS = "shards", "commits"
HINT_FOLDERS = (".workers", ".claims", ".suspects", ".plans", ".leases")
WORKERS, CLAIMS, SUSPECTS, PLANS, LEASES = HINT_FOLDERS
PAGE = "page.json"
# In `LEASES`. Once it is there, no worker may delete a shard that it has merged.
SEALING = "sealing.json"

RecordKind = Literal["start", "progress", "abort", "conflict", "reopened", "refused", "marker"]

SHARD_PATTERN = r"^(?:rank-(\d{5,9})\.|(?:shards/)?worker-)([0-9a-f]+)\.(\d+)\.parquet\Z"
_TERMS = re.compile(r"terms\.(\d{6})\.json")
_COMMITS = re.compile(r"([0-9a-f]{12})\.\d{6,9}\.json")
_VOID = re.compile(r"([0-9a-f]{12})\.(\d{6,9})\.void\.json")
_REUSED = re.compile(r"reused\.[0-9a-f]{20}\.json")
_CLAIM = re.compile(r"([\w-]+)\.(\d{1,9})\.json")
_RESUMABLE = re.compile(r"resume-[0-9a-f]{20}")
_RECORD = re.compile(rf"rank-(\d{{5,9}})\.({'|'.join(get_args(RecordKind))})\.json", re.ASCII)
_NOTICE = re.compile(r"([1-9]\d{0,29})\.([0-9a-f]{16})\.json", re.ASCII)
_STEP = re.compile(r"0|-?[1-9]\d*", re.ASCII)
_UNSAFE_IN_FOLDER = re.compile(r"^\.|[/\\%\x00-\x1f]")


def record_file(rank: int, kind: RecordKind) -> str:
    return f"rank-{rank:05d}.{kind}.json"


def shard_file(rank: int, nonce: str, number: int) -> str:
    return f"rank-{rank:05d}.{nonce}.{number:06d}.parquet"


def resumable_attempt(key: Any) -> str:
    """Names the attempt of a `resume=` value, which must be in canonical form."""
    text = json.dumps(key, sort_keys=True, separators=(",", ":"))
    return f"resume-{hashlib.sha256(text.encode()).hexdigest()[:20]}"


def is_resumable(attempt_name: str) -> bool:
    return _RESUMABLE.fullmatch(attempt_name) is not None


def worker_shard(worker: str, number: int) -> str:
    return f"{SHARDS}/worker-{worker}.{number:06d}.parquet"


def key_of_shard(file: str) -> tuple[str, int]:
    """The nonce and the number in a shard's name."""
    match = re.match(SHARD_PATTERN, file, re.ASCII)
    return (match[2], int(match[3])) if match else ("", 0)


def commits_file(worker: str, part: int) -> str:
    return f"{worker}.{part:06d}.json"


def worker_of_commits(file: str) -> str | None:
    return match[1] if (match := _COMMITS.fullmatch(file)) else None


def void_file(worker: str, number: int) -> str:
    return f"{worker}.{number:06d}.void.json"


def void_shards(files: Iterable[str]) -> set[tuple[str, int]]:
    return {(match[1], int(match[2])) for match in map(_VOID.fullmatch, files) if match}


def reused_file(attempt_name: str) -> str:
    return f"reused.{attempt_name.removeprefix('resume-')}.json"


def is_reused_file(file: str) -> bool:
    return _REUSED.fullmatch(file) is not None


def terms_file(number: int) -> str:
    return f"terms.{number:06d}.json"


def terms_numbers(files: Iterable[str]) -> list[int]:
    return sorted(int(match[1]) for match in map(_TERMS.fullmatch, files) if match)


def claim_file(unit: str, generation: int) -> str:
    return f"{unit}.{generation}.json"


def latest_claims(files: Iterable[str]) -> dict[str, int]:
    """Finds the highest generation of each unit that has been claimed."""
    claims = (match.groups() for match in map(_CLAIM.fullmatch, files) if match)
    return dict(sorted((unit, int(generation)) for unit, generation in claims))


class NoticeName(NamedTuple):
    """A notice's place in the order, and a digest of its attempt's path."""

    number: int
    subject: str

    @property
    def file(self) -> str:
        return f"{self.number}.{self.subject}.json"


def notice_subject(attempt_path: str) -> str:
    return short_digest(attempt_path)


def notices_in(files: Iterable[str]) -> list[NoticeName]:
    """Finds the notices among `files`, oldest first."""
    matches = filter(None, map(_NOTICE.fullmatch, files))
    return sorted(NoticeName(int(match[1]), match[2]) for match in matches)


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def ranks_with(kind: RecordKind, files: Iterable[str]) -> list[int]:
    """The ranks that have left a record of this kind."""
    ending = f".{kind}.json"
    matches = (_RECORD.fullmatch(file) for file in files if file.endswith(ending))
    return sorted(
        int(match[1]) for match in matches if match and match[0] == record_file(int(match[1]), kind)
    )


def is_shard(file: str) -> bool:
    return re.match(SHARD_PATTERN, file, re.ASCII) is not None


def is_attempt(files: Iterable[str]) -> bool:
    return any(file in (ATTEMPT, SEAL) or _RECORD.fullmatch(file) for file in files)


def is_step(folder_name: str) -> bool:
    return _STEP.fullmatch(folder_name) is not None


def to_folder_name(text: str) -> str:
    """`text` as one visible path component, so that `val/coco` is a usable name."""
    return _UNSAFE_IN_FOLDER.sub(lambda m: "%2E" if m[0] == "." else quote(m[0], safe=""), text)


def from_folder_name(folder_name: str) -> str:
    return unquote(folder_name)
