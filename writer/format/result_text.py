"""Puts a result into words, the same for a terminal, a pipe, the pages and a notebook."""

from __future__ import annotations

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from writer.format.messages import describe_value, some_of

if TYPE_CHECKING:
    from writer.format.result import Result

_MOST_NAMES, _MOST_SLICE_NOTES, _MOST_ROWS, _MOST_REMARKS = 8, 5, 20, 10


def printable(text: object) -> str:
    """Escapes control characters, since text from others' files must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def format_number(value: float | None) -> str:
    """Gives six digits. A count has all of its own, and a score below 1 never reads as 1."""
    if value is None:
        return "null"
    if abs(value) < 1e15 and value == int(value):
        return str(int(value))
    text = f"{value:.6g}"
    return f"{value:.12g}" if text == "1" and value < 1 else text


def format_interval(ends: Sequence[float] | None) -> str:
    return "null" if ends is None else f"[{', '.join(map(format_number, ends))}]"


def cells_of(metrics: Mapping[str, Any], intervals: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Pairs each name with its value, and with its interval if it has one."""
    ranges = {key: f" {format_interval(ends)}" for key, ends in intervals.items()}
    return [(key, format_number(value) + ranges.get(key, "")) for key, value in metrics.items()]


def group_notes(notes: Mapping[str, str]) -> dict[str, str]:
    """Gives each note once, under the names of all that it covers.

    >>> group_notes({"wer": "3 have no answer.", "cer": "3 have no answer."})
    {'wer, cer': '3 have no answer.'}
    """
    return dict(_merged(notes.items()))


def _merged(notes: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    keys_of: dict[str, list[str]] = {}
    for key, note in dict.fromkeys(notes):
        keys_of.setdefault(note, []).append(key)
    return [(some_of(keys, shown=_MOST_NAMES, show=str), note) for note, keys in keys_of.items()]


def title_of(result: Result) -> str:
    title = f"{result.run} {result.name} step {result.step}"
    ambiguous = result.state == "superseded" or result.ties_for_newest
    return f"{title} attempt {result.attempt}" if ambiguous else title


def headline_of(result: Result) -> str:
    value = "" if result.resume is None else f" {describe_value('resume', result.resume)}"
    headline = f"{title_of(result)}{value}: {result.state}"
    if not result.has_numbers:
        return headline
    writers = f"ranks {result.world_size}"
    if result.workers is not None:
        writers = f"workers {result.workers}, redone {result.redone:,}"
    return (
        f"{headline} (samples {result.samples:,}, {writers}, "
        f"repeats dropped {result.duplicates:,}, coverage {result.coverage})"
    )


def error_label(result: Result) -> str:
    """Labels `result.error`, which only tells the progress while the evaluation is waiting."""
    return "error: " if result.state in ("failed", "abandoned") else ""


def remarks_of(result: Result) -> list[str]:
    """Gives the indented lines that follow the numbers."""
    lines = [f"{error_label(result)}{result.error}"] if result.error else []
    lines += [f"note on {names}: {note}" for names, note in group_notes(result.notes).items()]
    lines += _notes_of_slices(result)
    lines += [f"health: {text}" for text in result.health.get("findings", [])]
    return [f"  {line}" for line in lines]


def _notes_of_slices(result: Result) -> list[str]:
    """Gives the first few notes that some slice has and the whole evaluation lacks."""
    told = set(result.notes.values())
    notes = (
        (repr(f"{by}={one['value']}"), note)
        for by, found in result.slices.items()
        for one in found
        for note in one["notes"].values()
        if note not in told
    )
    lines = [f"note on {places}: {note}" for places, note in _merged(notes)]
    more = ["--json has more notes on the slices."] * (len(lines) > _MOST_SLICE_NOTES)
    return [*lines[:_MOST_SLICE_NOTES], *more]


def _in_short(result: Result) -> tuple[str, list[tuple[str, str]], list[str]]:
    cells, remarks = cells_of(result.metrics, result.intervals), remarks_of(result)
    lines = remarks[:_MOST_REMARKS]
    if len(cells) > _MOST_ROWS:
        lines.insert(0, f"  and {len(cells) - _MOST_ROWS:,} more in .metrics")
    if len(remarks) > _MOST_REMARKS:
        lines.append(f"  and {len(remarks) - _MOST_REMARKS:,} more in .notes")
    rows = [(printable(key), cell) for key, cell in cells[:_MOST_ROWS]]
    return printable(headline_of(result)), rows, [*map(printable, lines)]


def as_text(result: Result) -> str:
    headline, rows, lines = _in_short(result)
    width = max((len(key) for key, _ in rows), default=0)
    return "\n".join([headline, *(f"  {key:{width}}  {cell}" for key, cell in rows), *lines])


def as_html(result: Result) -> str:
    headline, rows, lines = _in_short(result)
    body = "".join(f"<tr><th>{html.escape(key)}</th><td>{cell}</td></tr>" for key, cell in rows)
    below = "".join(f"<p>{html.escape(line.strip())}</p>" for line in lines)
    # These classes keep a notebook from reading a user's dollar signs as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(headline)}</p>'
        f"<table>{body}</table>{below}</div>"
    )
