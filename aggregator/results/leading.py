"""The leading metric, by which steps are ranked for `--keep-last` and on the pages.

It is the first metric that has a direction and is not the same at every step, among those that the
user named if there are any. Of the others, the metrics of a `correct` column come first, since the
user has said by it which answers are right.

    best_step([contenders_of(result, settings) for result in steps])  # (3, "accuracy")
"""

from __future__ import annotations

import math
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple, TypeAlias

from aggregator.results.directions import directions_of
from aggregator.results.methods import method_of
from aggregator.settings import Settings
from writer.format.metric_names import without_options
from writer.format.recipes import SCORER_PREFIX, owner_of, stamps_in
from writer.format.result import Result

_MOST_CONTENDERS = 12
_OF_CORRECT = re.compile(r"(.*[:/])?(correct|pass@\d+)")


class Contender(NamedTuple):
    """One step's value of a metric that could be the leading one."""

    key: str
    is_named: bool
    higher_is_better: bool
    value: float | None
    method: str
    samples: int = 0

    @property
    def merit(self) -> float:
        """A number that is higher for a better value."""
        if self.value is None:
            return -math.inf
        return self.value if self.higher_is_better else -self.value


Contenders: TypeAlias = tuple[Contender, ...]


def contenders_of(result: Result, settings: Settings) -> Contenders:
    """Picks the few metrics of a result that could lead. Only a complete result has any."""
    if result.state != "complete":
        return ()
    directions = directions_of(result, settings)
    directed = [key for key in wholes_first(result) if directions[key] is not None]
    asked = (*settings.config.section(result.name).metrics, *settings.metrics)
    named = [
        key
        for name in (*result.named, *(request.reported_as for request in asked))
        for key in islice(_keys_for(name, directed, result), 1)
    ]
    of_correct = filter(_OF_CORRECT.fullmatch, directed)
    return tuple(
        Contender(
            sys.intern(key),
            key in named,
            bool(directions[key]),
            result.metrics[key],
            method_of(key, result),
            result.samples or 0,
        )
        for key in islice(dict.fromkeys([*named, *of_correct, *directed]), _MOST_CONTENDERS)
    )


def wholes_first(result: Result) -> list[str]:
    """Lists a result's keys. A metric's parts, such as a thousand classes, come last."""
    return sorted(result.metrics, key=lambda key: key not in result.recipes and ":" not in key)


def leading_metric(*runs: Sequence[Contenders]) -> str | None:
    """Finds the leading metric of one or more runs, each of which has its steps in order.

    A run's last step says what was named. Where runs disagree, the commonest choice leads.
    """
    values: dict[str, set[float]] = {}
    usual = _usual_samples(step[0] for step in chain(*runs) if step)
    for one in chain.from_iterable(chain(*runs)):
        if one.value is not None:
            values.setdefault(one.key, set()).update([one.value] * (one.samples == usual))
    latest = [next((step for step in reversed(run) if step), ()) for run in runs]
    has_steps, named = any(len(run) > 1 for run in runs), Counter[str]()
    for step in latest:
        keys = [one.key for one in step if one.is_named and one.key in values]
        named.update(([key for key in keys if has_steps and len(values[key]) > 1] or keys)[:1])
    if named:
        return named.most_common(1)[0][0]
    counts = Counter(one.key for step in latest for one in step if one.key in values)
    others = [key for key, _ in counts.most_common()] or [*values]
    return next((key for key in others if len(values[key]) > 1), others[0] if others else None)


def best_step(steps: Sequence[Contenders], metric: str | None = None) -> tuple[int, str] | None:
    """Gives the position of a run's best step, and the metric that says so: the leading one.

    The earliest wins a tie. Values that were computed differently from the last are ignored, and
    so are those over an unusual number of samples.
    """
    metric = metric or leading_metric(steps)
    found = [
        (at, one)
        for at, step in enumerate(steps)
        for one in step
        if one.key == metric and one.value is not None
    ]
    if not found:
        return None
    last = found[-1][1]
    alike = [(at, one) for at, one in found if one.method == last.method]
    usual = _usual_samples(one for _, one in alike)
    # A config may have changed the direction since an earlier step was published.
    merits = {at: last._replace(value=one.value).merit for at, one in alike if one.samples == usual}
    return max(merits, key=merits.__getitem__), last.key


def _usual_samples(values: Iterable[Contender]) -> int:
    """Finds the sample count that most of the work went into, so that smoke tests never set it."""
    counts = Counter(one.samples for one in values)
    return max(counts, key=lambda samples: (samples * counts[samples], samples), default=0)


def _keys_for(name: str, keys: Sequence[str], result: Result) -> Iterator[str]:
    """Finds the keys that a requested name gave: its value or parts, or a scorer's means."""
    scorer = SCORER_PREFIX + without_options(name)[0]
    for key in keys:
        owner = owner_of(key, result.recipes) or key
        is_under_head = owner.endswith(f"/{name}") and ":" not in owner.removesuffix(name)
        is_verdict = key.startswith("mean:") and scorer in stamps_in(result.recipes.get(owner))
        if name in (key, owner) or is_under_head or is_verdict:
            yield key
