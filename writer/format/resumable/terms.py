"""Holds every worker to one size, one set of ids and one set of columns.

The terms are a chain of records, each created once and each saying all that the earlier ones do.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from writer.errors import EvaluationFailed, InputError
from writer.format import paths
from writer.format.layouts import merge_layouts
from writer.format.records import DamagedRecord, read_record
from writer.format.resumable.ledger import Ledger
from writer.format.resumable.records import Terms, create_or_read
from writer.format.weights import WHY_WEIGHTS_DIFFER
from writer.storage.folder import Folder


def read_terms(attempt: Folder, files: Sequence[str]) -> tuple[Terms | None, int]:
    """Returns the latest terms that can be read, and the first number after them to try."""
    numbers = paths.terms_numbers(files)
    following = numbers[-1] + 1 if numbers else 0
    for number in reversed(numbers):
        try:
            return read_record(attempt, paths.terms_file(number), Terms), following
        except DamagedRecord:
            continue
        except FileNotFoundError:  # it may only be late, and what it says must not be skipped
            following = number
    return None, following


def terms_of(ledger: Ledger) -> Terms | None:
    """Returns the latest terms. If those records are all damaged, the commits still tell."""
    terms = read_terms(ledger.attempt, ledger.files)[0]
    for author in ledger.authors.values() if terms is None else ():
        terms = join_terms(ledger.attempt, terms, author.terms)
    return terms


def agree_on(attempt: Folder, ours: Terms) -> Terms:
    """Adds `ours` to the terms, and returns them. Raises `InputError` if they conflict."""
    agreed, number = read_terms(attempt, attempt.list().files)
    while (joined := join_terms(attempt, agreed, ours)) != agreed:
        with suppress(DamagedRecord):
            agreed = create_or_read(attempt, paths.terms_file(number), joined)
            if agreed is joined:
                break
        number += 1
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
    if earlier.weights and ours.weights and earlier.weights != ours.weights:
        raise InputError(
            f"This resume= was begun with other weights than this worker's model= has. {fix} "
            f"{WHY_WEIGHTS_DIFFER}"
        )
    layout = earlier.layout or ours.layout
    if earlier.layout and ours.layout and earlier.layout != ours.layout:
        try:
            both = {"the earlier work": earlier.layout, "this worker": ours.layout}
            layout = merge_layouts(both, who="Workers with one resume=", fix=fix)
        except EvaluationFailed as conflict:
            raise InputError(str(conflict)) from None
    return replace(
        earlier,
        ids=earlier.ids or ours.ids,
        chunk=earlier.chunk or ours.chunk,
        layout=layout,
        weights=earlier.weights or ours.weights,
    )
