"""The arguments that several commands share."""

from __future__ import annotations

import dataclasses
import inspect
import os
from collections.abc import Callable
from contextlib import closing
from enum import Enum
from typing import Annotated

import typer
from typer import Argument, Option

from aggregator.analysis.breakdown import Breakdown
from aggregator.analysis.intervals import Bootstrap
from aggregator.directory.overlay import with_output
from aggregator.planning.config import load_config
from aggregator.planning.requests import parse_requests
from aggregator.settings import Execution, OnProgress, Settings, ignore_progress
from aggregator.sinks import SINKS
from aggregator.spilling.memory import Memory
from aggregator.spilling.on_ray import RayWorkspace
from aggregator.user_metrics.isolation import MetricProcesses
from writer.errors import InputError
from writer.format.storage import Folder


class RepeatChoice(str, Enum):
    """The values of `--repeats`."""

    check = "check"
    first = "first"


Directory = Annotated[
    str, Argument(metavar="DIR", help="A root, a folder of roots, or any level inside one.")
]
Metrics = Annotated[
    list[str] | None,
    Option("--metrics", "-m", help="Names, with commas between. The default is the task's usual."),
]
Config = Annotated[
    str | None,
    Option("--config", metavar="FILE", help="TOML: metrics, options, class names, ground truth."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object a line.")]
All = Annotated[bool, Option("--all", help="Show superseded attempts too.")]
NoPredictions = Annotated[
    bool, Option("--no-predictions", help="Skip the merged predictions.parquet.")
]
Repeats = Annotated[
    RepeatChoice,
    Option(help="'first' keeps the first copy of a repeat even where padding cannot explain it."),
]


By = Annotated[
    list[str] | None,
    Option("--by", metavar="COLUMN", help="Each metric for each value of a column, or age:18,65."),
]
Ci = Annotated[bool, Option("--ci", help="Add 95% confidence intervals.")]
Resamples = Annotated[int, Option(min=2, help="How many the bootstrap draws.")]
ResampleBy = Annotated[
    str | None,
    Option(metavar="COLUMN", help="Intervals that draw this column's values, such as patients."),
]
Seed = Annotated[int, Option(min=0, help="The bootstrap's seed.")]


MetricTimeout = Annotated[
    float,
    Option(min=0, metavar="SECONDS", help="The limit on one call of your own metric. 0 is none."),
]
MemoryLimit = Annotated[
    str | None,
    Option(
        "--memory",
        metavar="SIZE",
        help="Such as 2GiB. Past it, work spills to TMPDIR. The default is half of what there is.",
    ),
]
Recompute = Annotated[bool, Option("--recompute", help="Compute the published metrics again.")]
AllowPartial = Annotated[
    bool, Option("--allow-partial", help="Score an incomplete evaluation, marked as partial.")
]
Output = Annotated[
    str | None, Option("--output", metavar="DIR", help="Keep results here, and only read the root.")
]
Results = Annotated[
    str | None, Option("--results", metavar="DIR", help="What `run` calls --output.")
]
StaleAfter = Annotated[
    float, Option(min=0, metavar="SECONDS", help="A rank silent for this long is taken for dead.")
]
KeepLast = Annotated[
    int | None,
    Option(min=0, metavar="N", help="Keep the samples of each name's last N steps and its best."),
]


def settings(
    context: typer.Context, metrics: list[str] | None, config: str | None, metric_timeout: float
) -> Settings:
    """Parses the metrics and the config. Users' code runs in child processes."""
    processes = context.with_resource(closing(MetricProcesses(metric_timeout)))
    return Settings(
        metrics=parse_requests(metrics, importer=processes.import_metric),
        config=load_config(config, processes.import_metric),
    )


def execution(memory: str | None, bar: OnProgress = ignore_progress) -> Execution:
    return Execution(memory=Memory.parse(memory, "--memory"), on_progress=bar)


def breakdown(
    by: list[str] | None,
    ci: bool,
    resamples: int,
    seed: int,
    bar: OnProgress = ignore_progress,
    *,
    resample_by: str | None = None,
) -> Breakdown:
    bootstrap = Bootstrap(resamples, seed, bar, resample_by)
    return Breakdown(by or (), bootstrap if ci or resample_by else None)


def with_sinks(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command an option for each sink. Its `**` parameter receives them."""
    signature = inspect.signature(command, eval_str=True)
    *own, _ = signature.parameters.values()
    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=Option(None, f"--{name}", metavar=sink.metavar, help=sink.help),
            annotation=str | None,
        )
        for name, sink in SINKS.items()
    ]
    vars(command)["__signature__"] = signature.replace(parameters=[*own, *added])
    return command


class EngineChoice(str, Enum):
    """The values of `--engine`."""

    threads = "threads"
    ray = "ray"

    def connect(
        self, bar: OnProgress, metric_timeout: float | None, memory: str | None
    ) -> Execution:
        if self is EngineChoice.threads:
            return execution(memory, bar)
        return dataclasses.replace(
            execution(memory, bar),
            cluster=RayWorkspace(),
            user_engine=RayWorkspace(metric_timeout or None).map,
        )


Engine = Annotated[EngineChoice, Option(help="Where the work runs.")]


def folder_at(directory: str, output: str | None = None) -> Folder:
    if not directory or os.path.isfile(directory):
        raise InputError(
            f"{directory!r} is not a directory. Give the root that the Writer was given."
        )
    top = Folder.at(directory)
    return with_output(top, Folder.at(output)) if output else top
