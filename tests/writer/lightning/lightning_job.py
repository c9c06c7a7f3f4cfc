"""DIR STRATEGY DEVICES: runs the scenarios for WriterCallback.

Each scenario has its own root under DIR, and each rank saves what it saw in DIR/seen.
"""

import importlib
import json
import os
import sys
from pathlib import Path

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from writer import GatherlessError
from writer.lightning import WriterCallback

pl = importlib.import_module(os.environ.get("LIGHTNING_PACKAGE", "lightning.pytorch"))

SIZE = 13  # with 2 or 3 ranks and batches of 2, predict's ranks differ in their count of batches
_generator = torch.Generator().manual_seed(0)
LOGITS = torch.randn(SIZE, 3, generator=_generator)
TARGET = torch.randint(3, (SIZE,), generator=_generator)
SAMPLES = [{"id": f"s{at:02}", "logits": LOGITS[at], "target": TARGET[at]} for at in range(SIZE)]
RIGHT_BY_EPOCH = [5, 9, 7, 6, 13]


def loader(samples=SAMPLES, **options):
    return DataLoader(samples, batch_size=2, **options)


def labelled(right):
    """Samples of class 0, each predicted rightly or not."""
    return [{"logits": torch.eye(3)[0 if one else 1], "target": 0} for one in right]


class Stream(IterableDataset):
    def __iter__(self):
        if not torch.distributed.is_initialized():
            return iter(SAMPLES)
        return iter(SAMPLES[torch.distributed.get_rank() :: torch.distributed.get_world_size()])


class ByParity(BatchSampler):
    def __iter__(self):
        return iter([at for at in self.sampler if at % 2 == odd] for odd in (0, 1))

    def __len__(self):
        return 2


def scores(model, batch):
    return {"logits": batch["logits"], "target": batch["target"]}


def with_ids(model, batch):
    return {"index": batch["id"], **scores(model, batch)}


def with_loss(model, batch):
    loss = torch.nn.functional.cross_entropy(batch["logits"], batch["target"])
    return {"loss": loss, **scores(model, batch)}


def bare_logits(model, batch):
    return batch["logits"]


def wrong_in_sanity_check(model, batch):
    logits = batch["logits"].roll(1, 1) if model.trainer.sanity_checking else batch["logits"]
    return {"logits": logits, "target": batch["target"]}


def by_epoch(model, batch):
    right = torch.tensor([int(one[1:]) for one in batch["id"]])
    right = right < RIGHT_BY_EPOCH[model.current_epoch]
    return {"pred": torch.where(right, batch["target"], 3), "target": batch["target"]}


def raises_midway(model, batch):
    if "s06" in batch["id"] or "s07" in batch["id"] or "s08" in batch["id"]:
        raise ZeroDivisionError("a bad batch")
    return scores(model, batch)


def raises_on_rank_1(model, batch):
    return (raises_midway if model.global_rank == 1 else scores)(model, batch)


class Model(pl.LightningModule):
    def __init__(self, step=scores):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.step = step

    def on_before_batch_transfer(self, batch, dataloader_idx):
        assert type(batch) is dict and set(batch) <= {"id", "logits", "target"}  # noqa: PT018
        return batch

    on_after_batch_transfer = on_before_batch_transfer

    def training_step(self, batch):
        return (self.weight * torch.rand(1)).sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.step(self, batch)

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def make_trainer(*callbacks, **options):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    return pl.Trainer(callbacks=list(callbacks), **{**defaults, **options})


def run_scenarios(top, **launch):
    def trainer(name, sizes=None, **options):
        return make_trainer(WriterCallback(top / name, sizes=sizes), **launch, **options)

    twice = trainer("stages")
    twice.validate(Model(), loader(SAMPLES[:7]), verbose=False)
    twice.validate(Model(), loader(shuffle=True), verbose=False)
    twice.test(Model(with_loss), loader(), verbose=False)
    twice.predict(Model(bare_logits), loader())

    pair = [loader(labelled([True, True])), loader(labelled([False, False]))]
    trainer("list").validate(Model(), pair, verbose=False)
    trainer("dict").validate(Model(), {"right": pair[0], "all_wrong": pair[1]}, verbose=False)
    four = loader(labelled([True, True, True, False]))
    trainer("sanity", num_sanity_val_steps=1).fit(Model(wrong_in_sanity_check), loader(), four)
    often = trainer("often", max_epochs=2, limit_train_batches=2, val_check_interval=1)
    often.fit(Model(), loader(), loader())
    trainer("limited", limit_val_batches=1).validate(Model(), loader(), verbose=False)
    trainer("limited", limit_test_batches=7).test(Model(), loader(), verbose=False)
    trainer("limited", limit_predict_batches=2).predict(Model(), loader())
    stream = trainer("stream", sizes={"val": SIZE})
    stream.validate(Model(with_ids), [loader(Stream())], verbose=False)
    stream.test(Model(with_ids), {"a": loader(Stream()), "b": loader()}, verbose=False)

    seen = {"monitors": run_monitors(top, **launch)}
    for name, step, batches, options in [
        ("raises", raises_midway, loader(), {}),
        ("timeout", scores, loader(), {"wait": True, "timeout": 0.2}),
        ("dropped", scores, loader(drop_last=True), {"wait": True, "aggregate": True}),
    ]:
        failing = make_trainer(WriterCallback(top / name, **options), **launch)
        try:
            failing.validate(Model(step), batches, verbose=False)
        except (GatherlessError, ZeroDivisionError) as error:
            seen[name] = [type(error).__name__, str(error)]
    (top / "seen").mkdir(exist_ok=True)
    (top / "seen" / f"{twice.global_rank}.json").write_text(json.dumps(seen))


def run_monitors(top, **launch):
    stopping = pl.callbacks.EarlyStopping(
        "val/accuracy", mode="max", patience=2, check_on_train_epoch_end=False
    )
    best = pl.callbacks.ModelCheckpoint(top / "checkpoints", monitor="val/accuracy", mode="max")
    callback = WriterCallback(top / "monitors", metrics=["accuracy"], aggregate=True, wait=True)
    options = {"max_epochs": 5, "limit_train_batches": 1, "enable_checkpointing": True}
    trainer = make_trainer(best, stopping, callback, **options, **launch)
    trainer.fit(Model(by_epoch), loader(), loader())
    return {
        "best": Path(best.best_model_path).name,
        "last": trainer.callback_metrics["val/accuracy"].item(),
        "results": {name: result.metrics for name, result in callback.results.items()},
    }


def run_spawned(top, **launch):
    seen = run_monitors(top, **launch)
    # The same launcher, without importing everything again.
    failing = make_trainer(WriterCallback(top / "raises"), **{**launch, "strategy": "ddp_fork"})
    try:
        failing.validate(Model(raises_on_rank_1), loader(), verbose=False)
    except torch.multiprocessing.ProcessRaisedException:
        print(json.dumps(seen))


if __name__ == "__main__":
    folder, strategy, devices = sys.argv[1:]
    scenarios = run_spawned if strategy == "ddp_spawn" else run_scenarios
    scenarios(Path(folder), strategy=strategy, devices=int(devices))
