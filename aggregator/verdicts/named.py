"""Finds the scorers among the metrics that were named."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from aggregator.planning.requests import Request
from aggregator.settings import Settings
from aggregator.user_metrics.importing import Imported
from aggregator.user_metrics.scorers.definition import ScorerMetric
from writer.errors import InputError


class Refused(InputError):
    """A scorer's name or columns cannot be used."""


class NamedScorer(NamedTuple):
    """A scorer, the name that its verdicts are stored under, and the options for its means."""

    name: str
    metric: ScorerMetric
    groupings: list[Mapping[str, str | None]]

    @property
    def version(self) -> str:
        return self.metric.terms.version


def requests_of(evaluation_name: str, settings: Settings) -> list[Request]:
    return [*settings.config.section(evaluation_name).metrics, *settings.metrics]


def scorers_of(evaluation_name: str, settings: Settings) -> list[NamedScorer]:
    """Lists each scorer once. Raises `Refused` if two have one name."""
    found: dict[str, NamedScorer] = {}
    import_paths: dict[str, str] = {}
    for request in requests_of(evaluation_name, settings):
        if not isinstance(metric := request.candidates[0], ScorerMetric):
            continue
        path = request.source.path if isinstance(request.source, Imported) else ""
        own = metric.name if metric.terms.is_named or not path else path.partition(":")[2]
        name = request.name or own
        scorer = found.setdefault(name, NamedScorer(name, metric, []))
        is_another = path and import_paths.setdefault(name, path) != path
        if is_another or scorer.version != metric.terms.version:
            raise Refused(f"Two scorers are called {name!r}. Give each a name of its own.")
        scorer.groupings.append(request.grouping)
    return list(found.values())
