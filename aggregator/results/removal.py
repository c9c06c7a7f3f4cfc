"""Deletes attempts or their samples. It touches only our own files, and can be interrupted."""

from __future__ import annotations

import errno
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from aggregator.shards.files import holds_samples, holds_verdicts, is_our_file
from writer.format import paths
from writer.format.notices import folders_to_notify
from writer.format.records import replace_record
from writer.format.result import read_published
from writer.storage.folder import Folder


@dataclass(frozen=True)
class Removal:
    """Files to delete from one attempt. An `old` one loses its samples, and others go whole."""

    folder: Folder
    reason: Literal["superseded", "unfinished", "old"]
    files: Sequence[str]


def carry_out(removals: Sequence[Removal]) -> None:
    """Deletes the files. Raises `OSError`.

    The records that say what supersedes what go only once every attempt is empty. Otherwise a
    result that was still to be removed could pass for a current one.
    """
    for removal in removals:
        (_drop_samples if removal.reason == "old" else _empty)(removal)
    for removal in removals:
        if removal.reason != "old":
            for file in [*filter(_is_start_record, removal.files), paths.REMOVING, paths.ATTEMPT]:
                removal.folder.delete(file)
            removal.folder.delete_if_empty()
            _delete_notices(removal.folder)


def our_files(folder: Folder) -> list[str]:
    """An attempt's files that have our names. A worker's shards are named by their path."""
    folders, files = folder.store.list(folder.path)
    shards = folder.store.list(folder.path_of(paths.SHARDS))[1] if paths.SHARDS in folders else []
    named = (f"{paths.SHARDS}/{file}" for file in filter(holds_samples, shards))
    return sorted([*filter(is_our_file, files), *named])


def _is_start_record(file: str) -> bool:
    return bool(paths.ranks_with("start", [file]))


def _empty(removal: Removal) -> None:
    folder = removal.folder

    def mark_as_removing() -> None:
        with folder.replace(paths.REMOVING):
            pass

    _write_first(removal, mark_as_removing)
    for file in removal.files:
        if file != paths.ATTEMPT and not _is_start_record(file):
            folder.delete(file)
    _drop_workers_folders(folder, [*paths.HINT_FOLDERS, paths.COMMITS])
    _drop_folders(folder, [paths.VERDICTS], holds_verdicts)


def _drop_samples(removal: Removal) -> None:
    folder = removal.folder
    if (published := read_published(folder)) is None:
        return
    if not published.cleaned:  # first, so that the missing shards are never taken for damage
        cleaned = replace(published, cleaned=True, predictions_file=None)
        _write_first(removal, lambda: replace_record(folder, paths.METRICS, cleaned))
    for file in removal.files:
        folder.delete(file)
    _drop_workers_folders(folder, paths.HINT_FOLDERS)


def _drop_workers_folders(attempt: Folder, names: Collection[str]) -> None:
    if paths.is_resumable(attempt.name):
        _drop_folders(attempt, names, lambda file: file.endswith((".json", ".tmp")))
        (attempt / paths.SHARDS).delete_if_empty()


def _drop_folders(
    parent: Folder, names: Collection[str] | None, is_ours: Callable[[str], bool]
) -> None:
    """Empties the folders with these names, or all. A link is listed as no folder, and is left."""
    for name in parent.store.list(parent.path)[0]:
        if names is None or name in names:
            _drop_folders(folder := parent / name, None, is_ours)
            for file in filter(is_ours, folder.store.list(folder.path)[1]):
                folder.delete(file)
            folder.delete_if_empty()


def _write_first(removal: Removal, write: Callable[[], None]) -> None:
    """Calls `write`. On a full disk, it first deletes as few of the files as make room."""
    # What can be made again goes before the shards, and those before the records.
    spare = sorted(
        (file for file in removal.files if file != paths.ATTEMPT),
        key=lambda file: (not holds_samples(file), paths.is_shard(file)),
    )
    for file in spare:
        try:
            return write()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
        removal.folder.delete(file)
    return write()


def _delete_notices(attempt: Folder) -> None:
    """Deletes, where it may, the notices of an attempt that has been removed."""
    subject = paths.notice_subject(attempt.path)
    for notices in (folder / paths.NOTICES for folder in folders_to_notify(attempt)):
        with suppress(OSError):
            for one in paths.notices_in(notices.list().files):
                if one.subject == subject:
                    notices.delete(one.file)
