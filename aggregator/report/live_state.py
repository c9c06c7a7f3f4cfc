"""What the live page knows of each evaluation. The daemon writes it, and any thread may read it."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from aggregator.directory.discovery import Attempt, step_order
from aggregator.report.summaries import (
    Summary,
    directions_and_leading,
    key_of,
    shown_metrics,
    summarise,
)
from aggregator.results.leading import contenders_of
from aggregator.results.progress import EvaluationProgress
from aggregator.results.status import Status, read_status
from aggregator.settings import Settings
from writer.format.messages import without_secrets
from writer.format.result import Result
from writer.format.result_text import group_notes
from writer.storage.folder import Folder

_MAX_SCRAPED_METRICS = 200
_REMEMBERED_REMOVALS = 10_000


@dataclass(frozen=True, slots=True)
class Entry:
    """One evaluation. A result with numbers can be large, so it is read again when asked for."""

    attempt: Attempt  # less its files
    order: tuple[str, int]
    summary: Summary
    scraped_metrics: dict[str, float | None]
    result_without_numbers: Result | None
    changed_at: int

    def read_status(self) -> Status | None:
        files = self.attempt.folder.list().files
        return read_status(replace(self.attempt, files=files)) if files else None


class LiveState:
    """Keeps the newest attempt of each run, name and step under `top`, and numbers each change."""

    def __init__(self, top: Folder, settings: Settings) -> None:
        self.top, self._settings = top, settings
        self.is_loading = True  # until all that was there at the start has been read
        self._lock, self._instance = threading.Lock(), secrets.token_hex(4)
        self._entries: dict[str, Entry] = {}
        self._keys: dict[Folder, str] = {}
        self._removed_at: dict[str, int] = {}
        self._by_name: dict[str, Any] | None = None
        self._count = self._oldest_answerable = 0

    def put(self, attempt: Attempt, result: Result, progress: EvaluationProgress) -> None:
        summary = summarise(result, self._settings, progress)
        key, folder, scraped = summary.fields["key"], result.folder, summary.fields["metrics"]
        if summary.fields["more_metrics"]:
            scraped = shown_metrics(result, summary.contenders, _MAX_SCRAPED_METRICS)
        kept = None if result.has_numbers else result
        with self._lock:
            before = self._entries.get(key)
            is_unfinished = result.state in ("waiting", "abandoned")
            if before and "estimate" in before.summary.fields and is_unfinished:
                summary.fields["estimate"] = before.summary.fields["estimate"]
            if before and before.summary.fields == summary.fields:
                return
            self._count += 1
            self._keys[folder] = key
            self._removed_at.pop(key, None)
            attempt, order = replace(attempt, files=()), step_order(folder.parent)
            self._entries[key] = Entry(attempt, order, summary, scraped, kept, self._count)
            if summary.directions or (before and before.summary.directions):
                self._by_name = None

    def put_estimate(self, result: Result) -> None:
        """Adds an estimate, with the leading metric first, unless there is a result by now."""
        contenders = contenders_of(replace(result, state="complete"), self._settings)
        leading = self.leading().get(result.name) or ""
        keys = [leading, *(one.key for one in contenders), *result.intervals]
        values = {key: result.metrics.get(key) for key in keys if result.intervals}
        note = result.notes["estimate"]
        others = {k: one for k, one in result.notes.items() if k != "partial" and one != note}
        estimate = {
            "samples": result.samples,
            "metrics": {key: value for key, value in values.items() if value is not None},
            "intervals": result.intervals,
            "note": note,
            "notes": {k: without_secrets(one) for k, one in group_notes(others).items()},
        }
        with self._lock:
            if (one := self._entries.get(key := key_of(result))) and one.result_without_numbers:
                self._count += 1
                summary = one.summary._replace(fields={**one.summary.fields, "estimate": estimate})
                self._entries[key] = replace(one, summary=summary, changed_at=self._count)

    def remove(self, attempt: Folder) -> None:
        with self._lock:
            if (key := self._keys.pop(attempt, None)) is None:
                return
            self._count += 1
            del self._entries[key]
            self._by_name = None
            self._removed_at[key] = self._count
            if len(self._removed_at) > _REMEMBERED_REMOVALS:
                self._oldest_answerable = self._removed_at.pop(next(iter(self._removed_at)))

    def leading(self) -> dict[str, str | None]:
        with self._lock:
            return dict(self._names()["leading"])

    def entry(self, key: str) -> Entry | None:
        return self._entries.get(key)

    def entries(self) -> list[Entry]:
        """Lists the evaluations by run, name and step."""
        with self._lock:
            return _in_order(self._entries.values())

    def changes(self, token: str) -> dict[str, Any]:
        """Says what has changed since the answer that gave `token`, or else gives everything."""
        with self._lock:
            since = self._count_in(token)
            changed = (one for one in self._entries.values() if one.changed_at > (since or 0))
            removed = [] if since is None else self._removed_at.items()
            return {
                "token": f"{self._instance}-{self._count}",
                "reset": since is None,
                "loading": self.is_loading,
                "changed": [one.summary.fields for one in _in_order(changed)],
                "removed": [key for key, at in removed if at > (since or 0)],
                **self._names(),
            }

    def result(self, key: str) -> Result | None:
        """Gives the whole result of an evaluation that the daemon has found. Raises `OSError`."""
        if (entry := self.entry(key)) is None:
            return None
        if entry.result_without_numbers:
            return entry.result_without_numbers
        return status.result() if (status := entry.read_status()) else None

    def _names(self) -> dict[str, Any]:
        """Gives each name's directions and leading metric. The caller holds the lock."""
        if self._by_name is None:
            in_order = _in_order(self._entries.values())
            self._by_name = directions_and_leading(one.summary for one in in_order)
        return self._by_name

    def _count_in(self, token: str) -> int | None:
        instance, _, count = token.partition("-")
        if instance != self._instance or not count.isdecimal() or len(count) > 20:
            return None
        return int(count) if self._oldest_answerable <= int(count) <= self._count else None


def _in_order(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda one: one.order)
