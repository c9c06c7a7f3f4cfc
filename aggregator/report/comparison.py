"""What a page shows of two evaluations: which is better, and the samples fixed and broken."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from aggregator.analysis.better import Contest, Flips, flips_of
from aggregator.analysis.compare import Compared
from aggregator.analysis.intervals import Bootstrap
from aggregator.analysis.slices import group_rows
from aggregator.report.listing import PAGE, Listing, Rows
from aggregator.report.page import render
from aggregator.report.selection import slice_texts
from aggregator.report.slice_data import suggest_groups
from aggregator.results.directions import directions_of
from writer.errors import InputError
from writer.format.arrays import Array

_IDENTITY = ("run", "name", "step", "samples", "path")
_KINDS = ("fixed", "broken")
# What a file holds: bytes of cards in all, and samples of each kind for each metric.
_MOST_BYTES = 20_000_000
_MOST_BY_LEADING, _MOST_BY_OTHERS = 500, 100


class ComparisonView:
    """Keeps a comparison's rows, so that any page of its samples can be built without it."""

    def __init__(self, compared: Compared, bootstrap: Bootstrap, by: Sequence[str]) -> None:
        self._compared, self._bootstrap = compared, bootstrap
        self._contests = [*_contests_of(compared)]
        self._flips = {one.key: found for one in self._contests if (found := flips_of(one))}
        self._not_sliced = dict(compared.comparison.not_sliced)
        first = compared.paired[0]
        groups, self._unsliced = ({}, []) if by else suggest_groups(first.rescorer)
        for column in by:
            try:
                groups[column] = group_rows(first.rescorer, column)
            except InputError as error:
                self._not_sliced[column] = str(error)
        # For each column: its values, their texts, and the number of each paired row's value.
        self._slicings: dict[str, tuple[list[Any], list[str], Array]] = {}
        for column, found_groups in groups.items():
            codes = np.zeros(len(first.rescorer.kept), np.int64)
            for code, (_, positions) in enumerate(found_groups):
                codes[positions] = code
            values = [value for value, _ in found_groups]
            self._slicings[column] = values, slice_texts(values), codes[first.positions]

    def describe(self) -> dict[str, Any]:
        """Builds what static/comparison.js draws."""
        found = dataclasses.asdict(self._compared.comparison)
        changed, sides = found["changed_samples"], []
        measure = changed[0]["measure"] if changed else None
        for label, (rescorer, positions) in zip("ab", self._compared.sides, strict=True):
            found[label] = {name: getattr(rescorer.result, name) for name in _IDENTITY}
            sides.append(Rows(rescorer, positions, np.array([one[label] for one in changed])))
        return {
            **found,
            # A list, since JavaScript puts an object's numeric keys first.
            "metrics": [{"key": key, **row} for key, row in found["metrics"].items()],
            "contests": [*map(self._describe_contest, self._contests)],
            "changed_samples": Listing(sides, measure).page(),
            "not_sliced": [*self._not_sliced.values()],
            "unsliced": self._unsliced,
            "resamples": self._bootstrap.resamples,
            "by": self._bootstrap.by,
        }

    def _describe_contest(self, contest: Contest) -> dict[str, Any]:
        comparison, key = self._compared.comparison, contest.key
        row, answer = comparison.metrics[key], comparison.answer
        if key != comparison.leading:
            p_value = (
                self._bootstrap.p_value(contest.a, contest.b, key) if row["interval"] else None
            )
            answer = contest.answer(row, p_value)
        if not (flips := self._flips.get(key)):
            return {"key": key, "answer": answer, "measure": None}
        return {
            "key": key,
            "answer": answer,
            "measure": flips.a.measure,
            "scored": flips.a.scored,
            "out_of": flips.a.out_of,
            "undefined": int(
                np.count_nonzero(np.isnan(flips.a.values) != np.isnan(flips.b.values))
            ),
            **{kind: len(getattr(flips, kind)) for kind in _KINDS},
            "slicings": [
                {"column": by, "slices": [*self._slices(by, key, flips)]} for by in self._slicings
            ],
        }

    def _slices(self, by: str, key: str, flips: Flips) -> Iterator[dict[str, Any]]:
        comparison, first = self._compared.comparison, self._compared.paired[0]
        resampled = comparison.slices.get(by, []) if key == comparison.leading else []
        by_value = {one["value"]: one for one in resampled}
        values, texts, codes = self._slicings[by]
        counts = {k: np.bincount(codes[getattr(flips, k)], minlength=len(values)) for k in _KINDS}
        for code in np.unique(codes).tolist():
            yield {
                **by_value.get(values[code], {}),
                "value": values[code],
                "text": texts[code],
                "samples": first.rescorer.count_samples(first.positions[codes == code]),
                **{kind: int(counts[kind][code]) for kind in _KINDS},
            }

    def listing(self, query: Mapping[str, str]) -> Listing:
        """Lists one `kind` of one `metric`, or those of them in a slice. Raises `InputError`."""
        flips = self._flips.get(query.get("metric", ""))
        if not flips or query.get("kind") not in _KINDS:
            raise InputError(f"Give kind=fixed or kind=broken, and a metric= of {[*self._flips]}.")
        places = getattr(flips, query["kind"])
        if "by" in query:
            _, texts, codes = self._slicings.get(query["by"], ([], [], places))
            if query.get("value") not in texts:
                raise InputError(f"{query['by']!r} has no slice {query.get('value')!r} here.")
            places = places[codes[places] == texts.index(query["value"])]
        sides = [
            Rows(side.rescorer, side.positions[places], scores.values[places])
            for side, scores in zip(self._compared.paired, (flips.a, flips.b), strict=True)
        ]
        return Listing(sides, flips.a.measure)

    def held(self) -> list[dict[str, Any]]:
        """Builds the cards that a file has room for. The kinds take turns, a page at a time."""
        lists, room = list[dict[str, Any]](), _MOST_BYTES
        for key, flips in self._flips.items():
            is_leading = key == self._compared.comparison.leading
            lists += [{"metric": key, "kind": kind, "entries": []} for kind in _KINDS]
            for start in range(0, _MOST_BY_LEADING if is_leading else _MOST_BY_OTHERS, PAGE):
                for one in lists[-2:]:
                    places = getattr(flips, one["kind"])[start : start + PAGE]
                    if room <= 0 or not len(places):
                        continue
                    entries = self.listing(one).page(start)["entries"]
                    for entry, place in zip(entries, places, strict=True):
                        entry["slices"] = [
                            t[codes[place]] for _, t, codes in self._slicings.values()
                        ]
                        room -= len(msgspec.json.encode(entry))
                        one["entries"] += [entry] * (room >= 0)
        return lists


def _contests_of(compared: Compared) -> Iterator[Contest]:
    """Gives the contest of the leading metric, then of those with a value for each sample."""
    comparison = compared.comparison
    others = [one.key for one in compared.paired[0].metrics if one.metric.per_sample]
    for key in dict.fromkeys([comparison.leading, *others]) if comparison.leading else ():
        is_paired = key and comparison.metrics.get(key, {}).get("difference") is not None
        if is_paired and (contest := Contest.of(*compared.paired, [key])):
            yield contest


def build_comparison(compared: Compared, bootstrap: Bootstrap, by: Sequence[str]) -> str:
    """Renders the comparison as one file."""
    directions: dict[str, bool] = {}
    for side in compared.sides:
        said = directions_of(side.rescorer.result, side.rescorer.settings)
        directions |= {key: one for key, one in said.items() if one is not None}
    view = ComparisonView(compared, bootstrap, by)
    data = {**view.describe(), "held": view.held(), "directions": directions}
    return render(data, "comparison_page.js")
