"""The arguments that several commands share, and the settings that they turn into.

`compare` takes `MetricOptions`, `report` takes `SliceOptions`, and so on. Each class adds to the
one before.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from inspect import Parameter
from typing import Annotated, Any, Literal, get_type_hints

import typer
from typer import Argument, Option

from aggregator.analysis.breakdown import Breakdown
from aggregator.analysis.intervals import Bootstrap
from aggregator.custom.isolation import MetricProcesses
from aggregator.directory.overlay import with_output
from aggregator.planning.config import load_config
from aggregator.planning.requests import parse_requests
from aggregator.settings import Execution, OnProgress, RepeatPolicy, Settings
from aggregator.sinks import SINKS
from aggregator.spilling.memory import Memory
from aggregator.spilling.on_ray import RayWorkspace
from writer.errors import InputError
from writer.storage.folder import Folder

Directory = Annotated[
    str, Argument(metavar="DIR", help="A root, a folder of roots, or any level inside one.")
]
Config = Annotated[
    str | None,
    Option("--config", metavar="FILE", help="TOML: metrics, options, class names, ground truth."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object a line.")]
All = Annotated[bool, Option("--all", help="Show superseded attempts too.")]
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


@dataclass(frozen=True)
class MetricOptions:
    """The options of every command that computes metrics."""

    context: typer.Context
    metrics: Annotated[
        list[str] | None,
        Option(
            "--metrics", "-m", help="Names, with commas between. The default is the task's usual."
        ),
    ] = None
    config: Config = None
    metric_timeout: MetricTimeout = 0
    memory: MemoryLimit = None
    resamples: Annotated[int, Option(min=2, help="How many the bootstrap draws.")] = 1000
    resample_by: Annotated[
        str | None,
        Option(
            metavar="COLUMN", help="Intervals that draw this column's values, such as patients."
        ),
    ] = None
    seed: Annotated[int, Option(min=0, help="The bootstrap's seed.")] = 0

    def settings(self) -> Settings:
        """Parses the metrics and the config. Users' code runs in child processes.

        Unless either is named, a published result is left as it is.
        """
        processes = self.context.with_resource(closing(MetricProcesses(self.metric_timeout)))
        metrics = parse_requests(self.metrics, importer=processes.import_metric)
        config = load_config(self.config, processes.import_metric)
        is_named = bool(metrics) or config.was_given
        return Settings(metrics=metrics, config=config, predictions=False, add_metrics=is_named)

    def execution(self, bar: OnProgress) -> Execution:
        return Execution(memory=Memory.parse(self.memory, "--memory"), on_progress=bar)

    def bootstrap(self, bar: OnProgress) -> Bootstrap:
        return Bootstrap(self.resamples, self.seed, bar, self.resample_by)


@dataclass(frozen=True)
class SliceOptions(MetricOptions):
    """Adds the options for slices and intervals."""

    ci: Annotated[bool, Option("--ci", help="Add 95% confidence intervals.")] = False
    by: Annotated[
        list[str] | None,
        Option(
            "--by", metavar="COLUMN", help="Each metric for each value of a column, or age:18,65."
        ),
    ] = None

    def breakdown(self, bar: OnProgress) -> Breakdown:
        return Breakdown(
            self.by or (), self.bootstrap(bar) if self.ci or self.resample_by else None
        )


@dataclass(frozen=True)
class RunOptions(SliceOptions):
    """Adds the options of `run` and `watch`, which bring published results up to date."""

    as_json: Json = False
    everything: All = False
    no_predictions: Annotated[
        bool, Option("--no-predictions", help="Skip the merged predictions.parquet.")
    ] = False
    repeats: Annotated[
        RepeatPolicy,
        Option(
            help="'first' keeps the first copy of a repeat even where padding cannot explain it."
        ),
    ] = "check"
    engine: Annotated[Literal["threads", "ray"], Option(help="Where the work runs.")] = "threads"
    allow_partial: Annotated[
        bool, Option("--allow-partial", help="Score an incomplete evaluation, marked as partial.")
    ] = False
    output: Output = None
    recompute: Annotated[
        bool, Option("--recompute", help="Compute the published metrics again.")
    ] = False

    def settings(self) -> Settings:
        return dataclasses.replace(
            super().settings(),
            add_metrics=True,
            repeats=self.repeats,
            predictions=not self.no_predictions,
            allow_partial=self.allow_partial,
            recompute=self.recompute,
        )

    def execution(self, bar: OnProgress) -> Execution:
        if self.engine == "threads":
            return super().execution(bar)
        return dataclasses.replace(
            super().execution(bar),
            cluster=RayWorkspace(),
            user_engine=RayWorkspace(self.metric_timeout or None).map,
        )


@dataclass(frozen=True)
class WatchOptions(RunOptions):
    """The options of `watch`, which by default gives up on a metric that hangs."""

    metric_timeout: MetricTimeout = 3600


def expanded(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer a command's first parameter, a `MetricOptions`, as one option for each field.

    A `**` parameter becomes one option for each sink.
    """
    first, *rest = inspect.signature(command, eval_str=True).parameters.values()
    group, keyword = first.annotation, functools.partial(Parameter, kind=Parameter.KEYWORD_ONLY)
    types = get_type_hints(group, include_extras=True)
    options = [
        keyword(n, annotation=one, default=getattr(group, n, None)) for n, one in types.items()
    ]
    options += [one.replace(kind=one.KEYWORD_ONLY) for one in rest if one.kind != one.VAR_KEYWORD]
    for name, sink in SINKS.items() if rest[-1].kind == Parameter.VAR_KEYWORD else ():
        option = Option(None, f"--{name}", metavar=sink.metavar, help=sink.help)
        options.append(keyword(name, annotation=str | None, default=option))

    @functools.wraps(command)
    def call(**given: Any) -> None:
        shared = group(**{name: given.pop(name) for name in types})
        command(shared, **given)

    vars(call)["__signature__"] = inspect.Signature(options)
    return call


def folder_at(directory: str, output: str | None = None) -> Folder:
    if not directory or os.path.isfile(directory):
        raise InputError(
            f"{directory!r} is not a directory. Give the root that the Writer was given."
        )
    top = Folder.at(directory)
    return with_output(top, Folder.at(output)) if output else top
