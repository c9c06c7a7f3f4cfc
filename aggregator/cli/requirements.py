"""`--require`: bounds that the highest step, and the one written last, must meet."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from writer.errors import InputError
from writer.format.messages import some_of
from writer.format.result import Result
from writer.format.result_text import format_number, title_of
from writer.storage.folder import Folder

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# The comparison is the last one, since a name may hold anything, such as the class `<unk>`.
_REQUIREMENT = re.compile(rf"(.*[^\s=!<])\s*(>=|<=|>|<)\s*({_NUMBER})", re.ASCII)
_SECOND_COMPARISON = re.compile(rf"^{_NUMBER}\s*[<>]|[<>]=?\s*{_NUMBER}[\s,;&]|^[^<]*>$")


@dataclass(frozen=True)
class Requirement:
    """One bound on one metric."""

    metric: str
    comparison: str
    bound: float

    @staticmethod
    def parse(text: str) -> Requirement:
        match = _REQUIREMENT.fullmatch(text.strip())
        if (
            not match
            or _SECOND_COMPARISON.search(match[1])
            or match[1].count("(") != match[1].count(")")
            or not math.isfinite(float(match[3]))
        ):
            raise InputError(
                f"--require takes a metric, one of >=, <=, > and <, and a number, but got "
                f'{text!r}. Give it once for each bound, in quotes: --require "auroc>=0.95".'
            )
        return Requirement(match[1], match[2], float(match[3]))

    def __str__(self) -> str:
        return f"{self.metric}{self.comparison}{self.bound!r}"

    def shortfall(self, result: Result) -> str | None:
        """Says why the result does not meet the bound, or returns None if it does."""
        if result.state == "partial" or not result.has_numbers:
            return f"the evaluation is {result.state}"
        alike = [key for key in result.metrics if _unspaced(key) == _unspaced(self.metric)]
        if self.metric not in result.metrics and len(alike) != 1:
            found = some_of(list(result.metrics), shown=20) or "none"
            return (
                "it has no such metric. Name it with --metrics, or give the folder of the "
                f"evaluations that have it. It has {found}"
            )
        key = self.metric if self.metric in result.metrics else alike[0]
        if (value := result.metrics[key]) is None:
            return f"it is null. {result.notes.get(key, '')}".rstrip(". ")
        if _COMPARISONS[self.comparison](value, self.bound):
            return None
        return f"it is {format_number(value)}, which misses by {abs(value - self.bound):.3g}"


def _unspaced(name: str) -> str:
    return re.sub(r"\s*([(),=])\s*", r"\1", name)


def unmet(
    requirements: Sequence[Requirement], results: Sequence[Result], top: Folder
) -> Iterator[str]:
    """Yields a line for each requirement that a name's highest or last written step fails."""
    by_name: dict[str, list[Result]] = {}
    for result in results:
        by_name.setdefault(result.folder.parent.parent.path, []).append(result)
    for found in by_name.values():
        current = [one for one in found if one.state != "superseded"] or found
        steps = {max(one.step for one in current), max(current, key=lambda one: one.order).step}
        for result in (one for one in current if one.step in steps):
            for requirement in requirements:
                is_stale = result.state == "superseded" and result.path != top.path
                if why := "it is superseded" if is_stale else requirement.shortfall(result):
                    yield f"{title_of(result)} fails the requirement {requirement}: {why}."
