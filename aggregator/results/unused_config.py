"""Warns of what a config file names and no evaluation has, which is usually a misspelling."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from aggregator.planning.config import Config
from aggregator.results.directions import names_for_directions
from writer.format.messages import suggest
from writer.format.result import Result


def unused_config(config: Config, results: Sequence[Result]) -> Iterator[str]:
    """Yields a warning for each section and each direction that applies to none of `results`."""
    evaluations = {result.name for result in results}
    for name in config.by_name:
        if name not in evaluations:
            hint = suggest(name, evaluations)
            yield f"The config's [evaluations.{name}] matches no evaluation.{hint}"
    said, used, valid = set[str](), set[str](), set[str]()
    for result in results:
        directions = config.section(result.name).setup.higher_is_better
        if directions and result.has_numbers:
            names = names_for_directions(result)
            said.update(directions)
            used |= names & directions.keys()
            valid |= names
    for name in sorted(said - used):
        hint = suggest(name, valid)
        yield f"The config's higher_is_better names {name!r}, which no metric matches.{hint}"
