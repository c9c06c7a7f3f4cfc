"""Finds the scorers among the metrics that were named."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from aggregator.custom.importing import Imported
from aggregator.custom.scorers.definition import LAMBDA, ScorerMetric
from aggregator.planning.requests import Request
from aggregator.settings import Settings
from writer.errors import InputError


class Refused(InputError):
    """A scorer's name or columns cannot be used."""


class NamedScorer(NamedTuple):
    """A scorer, what its verdicts are stored under, and the options for its means."""

    name: str
    version: str
    metric: ScorerMetric
    groupings: list[Mapping[str, str | None]]
    bound: str  # the checksum of an unnamed partial's arguments, for `adoption`


def requests_of(evaluation_name: str, settings: Settings) -> list[Request]:
    """Lists what may be a scorer: what the config and the flags name, and the job's objects."""
    configured = settings.config.section(evaluation_name).metrics
    return [*configured, *settings.metrics, *settings.job_objects]


def scorers_of(evaluation_name: str, settings: Settings) -> list[NamedScorer]:
    return scorers_in(requests_of(evaluation_name, settings))


def scorers_in(requests: Sequence[Request]) -> list[NamedScorer]:
    """Lists each scorer once. Raises `Refused` if two have one name, or one can have none."""
    found: dict[str, NamedScorer] = {}
    import_paths: dict[str, str] = {}
    for request in requests:
        if not isinstance(metric := request.candidates[0], ScorerMetric):
            continue
        path = request.source.path if isinstance(request.source, Imported) else ""
        name = request.reported_as
        if name == LAMBDA:
            raise Refused("A lambda with a version needs a name, as in metrics={name: scorer}.")
        version, bound = metric.version, "" if request.name or path else metric.bound
        scorer = found.setdefault(name, NamedScorer(name, version, metric, [], bound))
        is_another = path and import_paths.setdefault(name, path) != path
        if is_another or scorer.version != version:
            raise Refused(f"Two scorers are called {name!r}. Give each a name of its own.")
        scorer.groupings.append(request.grouping)
    return list(found.values())
