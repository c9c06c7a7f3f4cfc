"""Holds every worker to one size, one set of ids and one set of columns.

The terms are a chain of records, each created once and each saying all that the earlier ones do.
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from writer.errors import EvaluationFailed, InputError
from writer.format import paths
from writer.format.layouts import merge_layouts
from writer.format.records import DamagedRecord, encode_record, read_record
from writer.format.resumable.ledger import Ledger
from writer.format.resumable.records import Terms
from writer.format.storage import Folder


def read_terms(attempt: Folder, files: Sequence[str]) -> tuple[Terms | None, int]:
    """Returns the latest terms that are undamaged, and the number of the next record."""
    numbers = paths.terms_numbers(files)
    for number in reversed(numbers):
        try:
            return read_record(attempt, paths.terms_file(number), Terms), numbers[-1] + 1
        except (DamagedRecord, FileNotFoundError):
            continue
    return None, numbers[-1] + 1 if numbers else 0


def terms_of(ledger: Ledger) -> Terms | None:
    """Returns the latest terms. If those records are all damaged, the commits still tell."""
    terms = read_terms(ledger.attempt, ledger.files)[0]
    for commit in ledger.commits.values() if terms is None else ():
        terms = join_terms(ledger.attempt, terms, commit.terms)
    return terms


def agree_on(attempt: Folder, ours: Terms) -> Terms:
    """Adds `ours` to the terms, and returns them. Raises `InputError` if they conflict."""
    agreed, number = read_terms(attempt, attempt.list().files)
    while (joined := join_terms(attempt, agreed, ours)) != agreed:
        try:
            attempt.create(paths.terms_file(number), encode_record(joined))
        except FileExistsError:
            agreed = read_terms(attempt, [paths.terms_file(number)])[0] or agreed
            number += 1
        else:
            break
    return joined


def join_terms(attempt: Folder, earlier: Terms | None, ours: Terms) -> Terms:
    """Returns the terms that say what both do. Raises `InputError` if they conflict."""
    if earlier is None:
        return ours
    fix = (
        f"Nothing is lost. To go on with {attempt.path}, make them the same. "
        "For another evaluation, change resume=."
    )
    for name in ("size", "draws"):
        if (before := getattr(earlier, name)) != (now := getattr(ours, name)):
            raise InputError(
                f"This resume= was begun with {name}={before}, but this worker has {name}={now}. "
                f"{fix}"
            )
    if earlier.ids and ours.ids and earlier.ids != ours.ids:
        raise InputError(f"This resume= was begun with other ids than `remaining` was given. {fix}")
    layout = earlier.layout or ours.layout
    if earlier.layout and ours.layout and earlier.layout != ours.layout:
        try:
            both = {"the earlier work": earlier.layout, "this worker": ours.layout}
            layout = merge_layouts(both, who="Workers with one resume=", fix=fix)
        except EvaluationFailed as conflict:
            raise InputError(str(conflict)) from None
    return replace(
        earlier, ids=earlier.ids or ours.ids, chunk=earlier.chunk or ours.chunk, layout=layout
    )
