"""Logs to an MLflow run for each root, or to the one that `MLFLOW_RUN_ID` names."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from aggregator.sinks.base import Delivery, Sink, digest
from aggregator.sinks.keys import keyed_numbers

if TYPE_CHECKING:
    from mlflow import MlflowClient

_ROOT_TAG = "gatherless.root_digest"


class MLflow(Sink):
    """Sends each result's numbers to an MLflow run."""

    name, metavar = "mlflow", "URI"
    help = "Log each result to this MLflow tracking server."
    address_variables = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID")

    def prepare(self) -> None:
        # Its own retries last minutes, in silence.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        super().prepare()

    def send(self, deliveries: Sequence[Delivery]) -> None:
        from mlflow import MlflowClient

        metric: Any = import_module("mlflow.entities").Metric
        (delivery,) = deliveries
        client, attached = MlflowClient(self.target), os.environ.get("MLFLOW_RUN_ID")
        numbers = keyed_numbers(delivery, "-.: ", attached=bool(attached))
        now, step = int(time.time() * 1000), delivery.result.step
        client.log_batch(
            attached or _run_for(delivery, client),
            [metric(key, value, now, step) for key, value in numbers.items()],
            synchronous=True,
        )


def _run_for(delivery: Delivery, client: MlflowClient) -> str:
    experiment, root = _experiment(client), digest(delivery.root.path)
    if found := client.search_runs([experiment], f"tags.`{_ROOT_TAG}` = '{root}'", max_results=1):
        return str(found[0].info.run_id)
    run = client.create_run(experiment, tags={_ROOT_TAG: root}, run_name=delivery.result.run)
    client.set_terminated(run.info.run_id)  # nobody knows which result is the last
    return str(run.info.run_id)


def _experiment(client: MlflowClient) -> str:
    if name := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
        found = client.get_experiment_by_name(name)
        return str(found.experiment_id) if found else client.create_experiment(name)
    return os.environ.get("MLFLOW_EXPERIMENT_ID") or "0"
