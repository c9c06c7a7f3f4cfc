"""DIR first|second: evaluates with Lightning and with Transformers, under one resume= each.

In the first launch, both are cut short: the Trainer by an exception, and Lightning by SIGKILL.
Every step holds a collective, so ranks that took unequal numbers of steps would fail.
"""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist
from torch.nn import Linear

from tests.support.versions import is_before
from tests.writer.lightning import lightning_job
from tests.writer.transformers import trainer_job, trainer_models
from writer.lightning import WriterCallback
from writer.transformers import attach_writer

# Older releases run the same job under DDP.
CAN_SHARD = not is_before("torch", "2.6") and not is_before("lightning", "2.3")
if CAN_SHARD:
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard


class Interrupted(trainer_job.Doubled):
    steps, stops_after = 0, None

    def compute_loss(self, *args, **kwargs):
        if self.steps == self.stops_after:
            raise ZeroDivisionError
        self.steps += 1
        return super().compute_loss(*args, **kwargs)


def with_transformers(folder, is_first):
    model, samples = trainer_models.make("classification")
    arguments = {"per_device_eval_batch_size": 2}
    if not is_first:  # still 2 a rank
        arguments = {"per_device_eval_batch_size": 6, "accelerator_config": {"split_batches": True}}
    trainer = trainer_models.make_trainer(folder / "out", model, Interrupted, arguments)
    trainer.stops_after = 2 if is_first else None
    attach_writer(trainer, folder / "transformers", resume="key")
    with suppress(ZeroDivisionError):
        metrics = trainer.evaluate(samples)
        return {"metrics": metrics, "again": trainer.evaluate(samples), "steps": trainer.steps}


class Sharded(lightning_job.Model):
    def __init__(self, folder, is_first):
        super().__init__()
        self.folder, self.is_first, self.steps = folder, is_first, 0
        self.layer = None

    def configure_model(self):
        if not CAN_SHARD:
            self.layer = lambda logits: dist.barrier()
        elif self.layer is None:
            mesh = self.device_mesh["data_parallel"]
            self.layer = fully_shard(Linear(3, 3), mesh=mesh, reshard_after_forward=True)

    def validation_step(self, batch, batch_idx, dataloader_idx):
        if self.is_first and (dataloader_idx, batch_idx) == (1, 2):
            # All 7 samples of the first loader, and two batches a rank of the second.
            while rows_committed(self.folder) < 15:
                time.sleep(0.02)
            os.kill(os.getpid(), signal.SIGKILL)
        self.steps += 1
        self.layer(batch["logits"])
        self.log("own", 1.0, batch_size=1, sync_dist=True)
        return lightning_job.scores(self, batch)


def rows_committed(folder):
    commits = folder.glob("lightning/*/0/*/[!.]*commit*.json")
    return sum(len(json.loads(one.read_text())["ids"]) for one in commits)


def with_lightning(folder, is_first):
    model = Sharded(folder, is_first)
    options = {"resume": "key", "commit_seconds": 0, "aggregate": True, "wait": True}
    callback = WriterCallback(folder / "lightning", metrics="accuracy", **options)
    ranks = dist.get_world_size()
    strategy = ModelParallelStrategy(ranks, 1) if CAN_SHARD else "ddp"
    trainer = lightning_job.make_trainer(
        callback, strategy=strategy, devices=ranks, inference_mode=False
    )
    loaders = [lightning_job.loader(lightning_job.SAMPLES[:7]), lightning_job.loader()]
    metrics = trainer.validate(model, loaders, verbose=False)
    again = trainer.validate(model, loaders, verbose=False)
    return {"metrics": metrics[-1], "again": again[-1], "steps": model.steps}


class Noting(lightning_job.Model):
    def configure_model(self):
        self.seen = []

    def predict_step(self, batch):
        self.seen += batch["id"]
        return batch["logits"]


def predicted_ids(root, strategy):
    callback = WriterCallback(root, resume="key", sizes={"predict": 4})
    trainer = lightning_job.make_trainer(callback, strategy=strategy, devices=dist.get_world_size())
    model, some = Noting(), lightning_job.loader(sampler=[11, 3, 5, 8])
    trainer.predict(model, some, return_predictions=False)
    return model.seen


if __name__ == "__main__":
    folder, is_first = Path(sys.argv[1]), sys.argv[2] == "first"
    seen = {"transformers": with_transformers(folder, is_first)}
    seen["lightning"] = with_lightning(folder, is_first)
    seen["ddp"] = predicted_ids(folder / "ddp", "ddp")
    if CAN_SHARD:
        peers = ModelParallelStrategy(1, dist.get_world_size())
        seen["peers"] = predicted_ids(folder / "peers", peers)
    (folder / f"seen-{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()
