"""Logs to a Weights & Biases run for each root, or to the one that `WANDB_RUN_ID` names."""

from __future__ import annotations

import os
from collections.abc import Sequence
from importlib import import_module

from aggregator.sinks.base import Delivery, Sink
from aggregator.sinks.keys import keyed_numbers

# W&B's own step can only rise, and in the job's run it is the job's.
_STEP = "gatherless_step"


class WeightsAndBiases(Sink):
    """Sends each result's numbers to a Weights & Biases run."""

    name, metavar = "wandb", "PROJECT"
    help = "Log each result to this Weights & Biases project."
    batch_size = 100  # opening a run takes seconds
    address_variables = ("WANDB_RUN_ID", "WANDB_ENTITY", "WANDB_BASE_URL", "WANDB_MODE")

    @property
    def needs_run_id(self) -> bool:
        return not os.environ.get("WANDB_RUN_ID")

    def means_run_is_gone(self, failure: str) -> bool:
        return "previously created and deleted" in failure  # the error has no type of its own

    def prepare(self) -> None:
        os.environ.pop("WANDB_SERVICE", None)  # the job's service ends with the job
        os.environ.setdefault("WANDB_SILENT", "true")
        import_module("wandb")

    def send(self, deliveries: Sequence[Delivery]) -> None:
        import wandb

        attached, first = os.environ.get("WANDB_RUN_ID"), deliveries[0]
        shared = bool(attached) and wandb.setup().settings.mode in ("online", "shared")
        settings = wandb.Settings(
            console="off",
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
            x_primary=not attached,
            x_update_finish_state=not attached,
        )
        # `log` only queues. The run is finished each time, because that waits until it is stored.
        with wandb.init(
            project=self.target,
            id=attached or first.run_id,
            name=None if attached else first.result.run,
            mode="shared" if shared else None,
            resume=None if shared else "allow",
            settings=settings,
        ) as run:
            rows = [keyed_numbers(one, "-", attached=bool(attached)) for one in deliveries]
            run.define_metric(_STEP, hidden=True)
            for key in dict.fromkeys(key for row in rows for key in row):
                run.define_metric(key, step_metric=_STEP)
            for delivery, row in zip(deliveries, rows, strict=True):
                run.log({**row, _STEP: delivery.result.step})
