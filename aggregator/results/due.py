"""Decides what an evaluation's published files still lack, so that no work is done twice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from aggregator.pipeline.choose_metrics import choose_metrics
from aggregator.planning.config import Config
from aggregator.planning.plan import Plan
from aggregator.planning.recipes import requests_for
from aggregator.settings import RepeatPolicy, Settings
from aggregator.shards.evaluation import Evaluation
from writer.format import paths
from writer.format.result import PredictionsFile, Published


@dataclass(frozen=True)
class Work:
    """The metrics to compute, whether to write the merged file, and how to treat repeats."""

    plan: Plan
    predictions: bool
    repeats: RepeatPolicy


def work_due(
    evaluation: Evaluation, before: Published | None, files: Sequence[str], settings: Settings
) -> Work | None:
    """Compares what was asked for with the result `before`. Returns None if nothing is due."""
    name, named, layout = evaluation.name, evaluation.named_metrics, evaluation.layout
    if before is None:
        plan = choose_metrics(name, named, layout, settings, lenient=False)
        return Work(plan, settings.predictions, settings.repeats)
    plan = Plan()
    if settings.add_metrics:
        # Leaving the config out is no change to it, so what was computed with it stands.
        no_config = settings.config == Config()
        earlier = requests_for(before.recipes) if no_config else ()
        plan = choose_metrics(name, named, layout, settings, lenient=True, earlier=earlier)
        plan = plan.without(before.recipes, whatever_options=no_config)
    written = isinstance(before.predictions_file, PredictionsFile) and paths.PREDICTIONS in files
    predictions = settings.predictions and not written
    # The repeats of these very rows were accepted when `before` was computed.
    return Work(plan, predictions, "first") if plan.keys or predictions else None
