"""Runs the scorers that are due for a committed attempt, before its metrics are planned."""

from __future__ import annotations

import dataclasses
import logging
from functools import partial

from msgspec.structs import replace

from aggregator.pipeline.kept_rows import IdRange
from aggregator.pipeline.run import evaluate
from aggregator.planning.plan import Plan
from aggregator.results.publish import announced, withdraw_outdated
from aggregator.results.record import with_removed_samples
from aggregator.results.status import Phase, Status
from aggregator.settings import Execution, RepeatPolicy, Settings
from aggregator.shards.evaluation import Evaluation
from aggregator.shards.files import scorer_file
from aggregator.verdicts.named import NamedScorer, scorers_of
from aggregator.verdicts.reporting import with_stamp, without_outdated
from aggregator.verdicts.store import version_to_adopt
from aggregator.verdicts.update import make_tables, tables_due
from writer.format import paths
from writer.format.records import replace_record
from writer.format.result import read_published

_TOO_LATE = "The samples were removed, so this version of the scorer cannot be run."


def with_verdicts(status: Status, settings: Settings, execution: Execution) -> Status:
    """Returns the status once its verdict columns are up to date.

    Raises `InputError`, `EvaluationFailed` or `OSError`.
    """
    evaluation, attempt = status.evaluation, status.attempt
    is_published = status.phase is Phase.COMPLETE
    assert evaluation is not None
    scorers = scorers_of(evaluation.name, settings)
    # No job waits for a superseded attempt that has its result, and calls may cost money.
    is_past = attempt.superseded and not attempt.was_named
    if is_published and (is_past or not settings.add_metrics):
        scorers = []
    if _adopt(evaluation, scorers):
        status = status.read_again()
        return with_verdicts(status, settings, execution) if status.evaluation else status
    if is_published and status.record.cleaned:
        return _without_other_versions(status, scorers)
    if not (due := tables_due(evaluation, scorers)):
        return status
    with announced(evaluation):
        # No call is made for an evaluation that then fails its checks.
        repeats = "first" if is_published else settings.repeats
        rows = rows_to_score(evaluation, execution, repeats).selection
        make_tables(evaluation, due, scorers, rows, execution.on_progress, withdraw_outdated)
    return status.read_again()


def _adopt(evaluation: Evaluation, scorers: list[NamedScorer]) -> bool:
    """Gives one table that has no digest of its code to its scorer, and keeps the metrics."""
    folder, named = evaluation.folder, {one.name: one for one in scorers}
    for old in evaluation.scored:
        scorer = named.get(old.scorer) if old.origin is not None else None
        if not (scorer and evaluation.is_still_stored()):
            continue
        if version_to_adopt(folder, scorer) != old.version or scorer.version == old.version:
            continue
        new = replace(old, version=scorer.version, origin=None)
        # The metrics go first, so that after a kill the next run finishes the change.
        if (published := read_published(folder)) and evaluation.is_source_of(published):
            replace_record(folder, paths.METRICS, with_stamp(published, old, new))
        replace_record(folder, scorer_file(new.scorer), new)
        logging.getLogger("gatherless").warning(
            f"The stored verdicts of {new.scorer!r} in {folder.path!r} now belong to its present "
            "code. If other code gave them, pass a new version= to score again."
        )
        return True
    return False


def rows_to_score(
    evaluation: Evaluation,
    execution: Execution,
    repeats: RepeatPolicy,
    *,
    require_coverage: bool = True,
) -> IdRange:
    """Checks the logged rows, and selects those that the scorers are called on."""
    return evaluate(
        evaluation.with_scored(()),
        Plan(),
        execution,
        repeats=repeats,
        require_coverage=require_coverage,
        require_room=partial(
            execution.memory.require_room, why="A scorer holds every row's verdict at once."
        ),
    ).rows.whole


def _without_other_versions(status: Status, scorers: list[NamedScorer]) -> Status:
    """Shows null for a version that `clean` has made impossible to run. Nothing is stored."""
    evaluation = status.evaluation
    assert evaluation is not None
    stored = {one.scorer: one for one in evaluation.scored}
    unknown = [f"mean:{one.name}" for one in scorers if one.name not in stored]
    for scorer in scorers:
        if scorer.name in stored and stored[scorer.name].version != scorer.version:
            stored[scorer.name] = replace(stored[scorer.name], version=scorer.version)
    record = without_outdated(status.record, evaluation.with_scored([*stored.values()]), _TOO_LATE)
    return dataclasses.replace(status, record=with_removed_samples(record, unknown))
