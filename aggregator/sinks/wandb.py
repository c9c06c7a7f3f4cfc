"""Logs to a Weights & Biases run for each root, or to the one that `WANDB_RUN_ID` names."""

from __future__ import annotations

import os
import secrets
from collections.abc import Sequence
from contextlib import suppress

from aggregator.sinks.base import Delivery, Sink, digest, tell
from aggregator.sinks.keys import keyed_numbers
from writer.format.records import Record, encode_record, read_record, replace_record
from writer.storage.folder import Folder

# W&B's own step can only rise, and in the job's run it is the job's.
_STEP = "gatherless_step"


class RunRecord(Record, frozen=True, kw_only=True):
    """A run's id is a digest of this and the root's path, so a copy of the root has another run."""

    salt: str


class WeightsAndBiases(Sink):
    """Sends each result's numbers to a Weights & Biases run."""

    name, metavar = "wandb", "PROJECT"
    help = "Log each result to this Weights & Biases project."
    batch_size = 100  # opening a run takes seconds
    address_variables = ("WANDB_RUN_ID", "WANDB_ENTITY", "WANDB_BASE_URL", "WANDB_MODE")

    def __init__(self, target: str) -> None:
        super().__init__(target)
        self._unstored_salts: dict[str, str] = {}  # of the roots that cannot be written

    def prepare(self) -> None:
        os.environ.pop("WANDB_SERVICE", None)  # the job's service ends with the job
        os.environ.setdefault("WANDB_SILENT", "true")
        super().prepare()

    def send(self, deliveries: Sequence[Delivery]) -> None:
        if attached := os.environ.get("WANDB_RUN_ID"):
            return self._log(deliveries, attached, attached=True)
        run_id = self.run_id(root := deliveries[0].root)
        try:
            return self._log(deliveries, run_id, attached=False)
        except Exception as error:
            if "previously created and deleted" not in str(error):  # it has no type of its own
                raise
        if self.run_id(root) == run_id:  # or another aggregator has renewed it
            self.renew_run_id(root)
        new = self.run_id(root)
        tell(f"--wandb: run {run_id} was deleted, so new results of {root.path} go to run {new}.")
        return self._log(deliveries, new, attached=False)

    def run_id(self, root: Folder) -> str:
        """Returns the id of a root's run. Raises `OSError` or `EvaluationFailed`."""
        return digest(root.path + self._salt(root))

    def renew_run_id(self, root: Folder) -> None:
        salt = digest(self._salt(root))  # not random, so that two aggregators agree
        try:
            replace_record(root, self.receipt_file, RunRecord(salt=salt))
            self._unstored_salts.pop(root.path, None)
        except OSError:
            self._unstored_salts[root.path] = salt

    def _salt(self, root: Folder) -> str:
        if root.path in self._unstored_salts:
            return self._unstored_salts[root.path]
        with suppress(FileNotFoundError):
            return read_record(root, self.receipt_file, RunRecord).salt
        if not root.list().folders:  # writing would bring a deleted root back
            return ""
        salt = secrets.token_hex(8)
        try:
            root.create(self.receipt_file, encode_record(RunRecord(salt=salt)))
        except FileExistsError:
            return read_record(root, self.receipt_file, RunRecord).salt
        except OSError:
            return ""  # the only one that a restart would find again
        return salt

    def _log(self, deliveries: Sequence[Delivery], run_id: str, *, attached: bool) -> None:
        import wandb

        shared = attached and wandb.setup().settings.mode in ("online", "shared")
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
            id=run_id,
            name=None if attached else deliveries[0].result.run,
            mode="shared" if shared else None,
            resume=None if shared else "allow",
            settings=settings,
        ) as run:
            rows = [keyed_numbers(one, "-", attached=attached) for one in deliveries]
            run.define_metric(_STEP, hidden=True)
            for key in dict.fromkeys(key for row in rows for key in row):
                run.define_metric(key, step_metric=_STEP)
            for delivery, row in zip(deliveries, rows, strict=True):
                run.log({**row, _STEP: delivery.result.step})
