"""What the person running the aggregator asked for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from aggregator.parallel import Engine, map_in_threads
from aggregator.planning.config import Config
from aggregator.planning.requests import Request
from aggregator.spilling.memory import Memory
from aggregator.spilling.workspace import Workspace

# Called with what is being done, how much is finished, and how much there is.
OnProgress = Callable[[str, int, int], None]
RepeatPolicy = Literal["check", "first"]


def ignore_progress(activity: str, done: int, total: int) -> None:
    pass


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What to compute. It can be pickled, unless a metric given as an object cannot."""

    metrics: tuple[Request, ...] = ()
    config: Config = field(default_factory=Config)
    repeats: RepeatPolicy = "check"
    predictions: bool = True
    allow_partial: bool = False
    # Commands that only look leave a published result's metrics as they are.
    add_metrics: bool = True
    recompute: bool = False
    # The objects that the job has handed over for the one attempt that is being scored.
    job_objects: tuple[Request, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Execution:
    """How this process runs the work. Nothing here changes a number."""

    memory: Memory = field(default_factory=Memory)
    # Where the work runs. With None it is in threads, and spills only past `memory`.
    cluster: Workspace | None = None
    # Where users' `statistics` run. With None, they are called from the calling thread.
    user_engine: Engine | None = None
    on_progress: OnProgress = ignore_progress

    @property
    def engine(self) -> Engine:
        return self.cluster.map if self.cluster else map_in_threads


IN_THREADS = Execution()
