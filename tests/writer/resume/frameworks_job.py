"""DIR first|second: evaluates with Lightning and with Transformers, under one resume= each.

In the first launch, both are cut short: the Trainer by an exception, and Lightning by SIGKILL.
Every step holds a collective, so ranks that took unequal numbers of steps would fail.
The second launch tries changed data, on every rank and on one alone, before and after it finishes.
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
from torch.utils.data import DataLoader, SequentialSampler

from tests.support.versions import is_before
from tests.writer.lightning import lightning_job
from tests.writer.transformers import trainer_job, trainer_models
from writer import InputError
from writer.format.resumable.ledger import Ledger
from writer.lightning import WriterCallback
from writer.storage.folder import Folder
from writer.transformers import attach_writer

# Older releases run the same job under DDP.
CAN_SHARD = not is_before("torch", "2.6") and not is_before("lightning", "2.3")
if CAN_SHARD:
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard


class Interrupted(trainer_job.Doubled):
    stops_after = None

    def compute_loss(self, model, inputs, *args, **kwargs):
        if len(self.sizes) == self.stops_after:
            raise ZeroDivisionError
        self.sizes.append(len(inputs["input_ids"]))
        return super().compute_loss(model, inputs, *args, **kwargs)


def finish(root, evaluate, samples, sizes):
    """Evaluates twice. Before each time, tries other orders of the samples, which must fail."""
    seen = {"metrics": [], "sizes": [], "refusals": []}
    for _ in range(2):
        dist.barrier()
        shards = sorted(root.rglob("worker-*.parquet"))
        for is_changed in (True, dist.get_rank() == 1):
            try:
                evaluate(samples[::-1] if is_changed else samples)
            except InputError as error:
                seen["refusals"].append(str(error))
        assert sorted(root.rglob("worker-*.parquet")) == shards
        dist.barrier()
        sizes.clear()
        seen["metrics"].append(evaluate(samples))
        seen["sizes"].append([*sizes])
    return seen


def with_transformers(folder, is_first):
    model, samples = trainer_models.make("classification")
    arguments = {"per_device_eval_batch_size": 2}
    if not is_first:  # still 2 a rank
        arguments = {"per_device_eval_batch_size": 6, "accelerator_config": {"split_batches": True}}
    trainer = trainer_models.make_trainer(folder / "out", model, Interrupted, arguments)
    trainer.sizes, trainer.stops_after = [], 2 if is_first else None
    attach_writer(trainer, folder / "transformers", resume="key")
    if not is_first:
        return finish(folder / "transformers", trainer.evaluate, samples, trainer.sizes)
    with suppress(ZeroDivisionError):
        return trainer.evaluate(samples)


class Sharded(lightning_job.Model):
    def __init__(self, folder, is_first):
        super().__init__()
        self.folder, self.is_first, self.sizes = folder, is_first, []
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
        self.sizes.append(len(batch["id"]))
        self.layer(batch["logits"])
        self.log("own", 1.0, batch_size=1, sync_dist=True)
        return lightning_job.scores(self, batch)


def rows_committed(folder):
    ledgers = [Ledger(Folder.at(one)) for one in folder.glob("lightning/*/0/resume-*")]
    return sum(one.refresh() or len(one.done) for one in ledgers)


def with_lightning(folder, is_first):
    model = Sharded(folder, is_first)
    options = {"resume": "key", "commit_seconds": 0, "aggregate": True, "wait": True}
    callback = WriterCallback(folder / "lightning", metrics="accuracy", **options)
    ranks = dist.get_world_size()
    strategy = ModelParallelStrategy(ranks, 1) if CAN_SHARD else "ddp"
    trainer = lightning_job.make_trainer(
        callback, strategy=strategy, devices=ranks, inference_mode=False
    )

    def validate(samples):
        loaders = [lightning_job.loader(lightning_job.SAMPLES[:7]), lightning_job.loader(samples)]
        return trainer.validate(model, loaders, verbose=False)[-1]

    if is_first:
        return validate(lightning_job.SAMPLES)
    return finish(folder / "lightning" / "val_1", validate, lightning_job.SAMPLES, model.sizes)


class Noting(lightning_job.Model):
    def configure_model(self):
        self.seen = []

    def predict_step(self, batch):
        self.seen += batch["id"]
        return batch["logits"]


def predicted_ids(root, strategy, batches=None, size=4):
    callback = WriterCallback(root, resume="key", sizes={"predict": size})
    trainer = lightning_job.make_trainer(callback, strategy=strategy, devices=dist.get_world_size())
    model, some = Noting(), batches or lightning_job.loader(sampler=[11, 3, 5, 8])
    trainer.predict(model, some, return_predictions=False)
    return model.seen


if __name__ == "__main__":
    folder, is_first = Path(sys.argv[1]), sys.argv[2] == "first"
    seen = {"transformers": with_transformers(folder, is_first)}
    seen["lightning"] = with_lightning(folder, is_first)
    seen["ddp"] = predicted_ids(folder / "ddp", "ddp")
    batcher = lightning_job.ByParity(SequentialSampler(lightning_job.SAMPLES), 1, False)
    own = DataLoader(lightning_job.SAMPLES, batch_sampler=batcher)
    seen["own batches"] = predicted_ids(folder / "own", "ddp", own, size=lightning_job.SIZE)
    if CAN_SHARD:
        peers = ModelParallelStrategy(1, dist.get_world_size())
        seen["peers"] = predicted_ids(folder / "peers", peers)
    (folder / f"seen-{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()
