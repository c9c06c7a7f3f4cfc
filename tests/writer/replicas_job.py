"""DIR: trains models with BatchNorm on two ranks, and evaluates them in every supported way.

Each scenario has a root under DIR. Rank 0 saves the weights whose number it must give beside it.
"""

import copy
import json
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import transformers as hf
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from tests.support.versions import is_before
from tests.writer.lightning.lightning_job import make_trainer as lightning_trainer
from tests.writer.transformers.trainer_models import make_trainer
from writer import GatherlessError, Writer, indexed
from writer.lightning import WriterCallback
from writer.transformers import attach_writer

CAN_SHARD = not is_before("torch", "2.6") and not is_before("lightning", "2.3")
if CAN_SHARD:
    from torch.distributed.fsdp import fully_shard

SIZE = 21
_generator = torch.Generator().manual_seed(0)
X, Y = torch.randn(SIZE, 4, generator=_generator), torch.arange(SIZE) % 3
SAMPLES = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]
seen = {}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6, momentum=0.5), nn.Linear(6, 3))


def keep(root, layers, step=0):
    whole = {
        name: one.full_tensor() if hasattr(one, "full_tensor") else one
        for name, one in layers.state_dict().items()
    }
    if dist.get_rank() == 0:
        torch.save(whole, root.with_name(f"{root.name}-{step}.pt"))


def drift(layers):
    """Gives each rank statistics of its own, as a step of training does."""
    with torch.no_grad():
        layers.train()(X[dist.get_rank() :: 2])
    return layers.eval()


def nudge(layers):
    layers[2].bias.data[0] += dist.get_rank()


def note_error(root, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except GatherlessError as error:
        seen[root.name] = f"{type(error).__name__}: {error}"


@torch.no_grad()
def plain_loop(root, layers, *, shares):
    for buffer in layers.buffers() if shares else ():
        dist.broadcast(buffer, src=0)
    loader = DataLoader(SAMPLES, 4, sampler=DistributedSampler(SAMPLES, shuffle=False))
    with Writer(root, size=SIZE, model=layers) as writer:
        for index, batch in indexed(loader):
            writer.log(index, logits=layers(batch["x"]), target=batch["labels"])
    keep(root, layers)


def shard(layers, mesh=None):
    mesh = mesh or dist.device_mesh.init_device_mesh("cpu", (2,))
    fully_shard(layers[0], mesh=mesh)
    return fully_shard(layers, mesh=mesh)  # the root stays gathered after a forward pass


def with_plain_loops(top):
    ddp = nn.parallel.DistributedDataParallel(network())
    ddp(X[dist.get_rank() :: 2]).sum().backward()
    plain_loop(top / "ddp-module", ddp.module.eval(), shares=False)
    plain_loop(top / "ddp-module-shared", ddp.module, shares=True)
    if CAN_SHARD:
        layers = drift(shard(network()))
        plain_loop(top / "fsdp", layers, shares=False)
        plain_loop(top / "fsdp-shared", layers, shares=True)


class ForTrainer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, x, labels):
        logits = self.layers(x)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def with_the_trainer(top):
    def attached(root, callbacks=None, **writing):
        arguments = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
        arguments |= {"save_strategy": "no", "per_device_train_batch_size": 4}
        data = {"train_dataset": SAMPLES, "eval_dataset": SAMPLES, "data_collator": None}
        trainer = make_trainer(top / "out", model, arguments=arguments, callbacks=callbacks, **data)

        def columns(batch, logits):
            return {"logits": logits, "target": batch["labels"]}

        attach_writer(trainer, root, columns=columns, wait=False, aggregate=False, **writing)
        return trainer

    class Keep(hf.TrainerCallback):
        def on_evaluate(self, args, state, control, **kwargs):
            keep(top / "trainer", model.layers, state.global_step)

    model = ForTrainer()
    trainer = attached(top / "trainer", [Keep()])
    trainer.train()
    trainer.evaluate()
    seen["trainer-statistics"] = model.layers[1].running_mean.tolist()
    attached(top / "trainer-resumed", resume="a").evaluate()
    keep(top / "trainer-resumed", model.layers)
    nudge(model.layers)
    attached(top / "trainer-nudged").evaluate()
    attached(top / "trainer-unchecked", model=False).evaluate()
    root = top / "trainer-nudged-resumed"
    note_error(root, attached(root, resume="a").evaluate)


class Module(pl.LightningModule):
    def __init__(self, root, before=None):
        super().__init__()
        self.root, self.before, self.layers = root, before, network()

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.layers(batch["x"]), batch["labels"])

    def on_validation_epoch_start(self):
        if self.before:
            self.before(self.layers)
        keep(self.root, self.layers, self.global_step)

    def validation_step(self, batch):
        columns = {"logits": self.layers(batch["x"]), "target": batch["labels"]}
        return {**columns, "index": batch.get("id")}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Sharded(Module):
    def configure_model(self):
        shard(self.layers, self.device_mesh["data_parallel"])


class Averaging(pl.Callback):
    """Swaps in other weights for each validation, in the hooks that `WeightAveraging` uses."""

    def on_validation_epoch_start(self, trainer, module):
        self.raw = copy.deepcopy(module.state_dict())
        for parameter in module.parameters():
            parameter.data /= 2
        module.layers[1].running_var += dist.get_rank()

    def on_validation_epoch_end(self, trainer, module):
        module.load_state_dict(self.raw)


class OnRankZero(IterableDataset):
    def __iter__(self):
        samples = [{**one, "id": at} for at, one in enumerate(SAMPLES)]
        return iter([] if dist.get_rank() else samples)


def with_lightning(top):
    def trainer(root, *callbacks, strategy="ddp", **writing):
        options = {"limit_train_batches": 1, "max_epochs": 2, "inference_mode": False}
        callback = WriterCallback(root, **writing)
        return lightning_trainer(*callbacks, callback, strategy=strategy, devices=2, **options)

    loader = DataLoader(SAMPLES, 4)
    root = top / "lightning"
    trainer(root).fit(Module(root), loader, loader)
    root = top / "lightning-averaged"
    unshared = pl.strategies.DDPStrategy(broadcast_buffers=False)
    trainer(root, Averaging(), strategy=unshared).fit(module := Module(root), loader, loader)
    seen["lightning-statistics"] = module.layers[1].running_mean.tolist()
    root = top / "lightning-idle-rank"
    idle = trainer(root, sizes={"val": SIZE})
    idle.validate(Module(root, drift), DataLoader(OnRankZero(), 4), verbose=False)
    # Lightning skips the whole loop on a rank whose loader is empty. It must not hang the others.
    root = top / "lightning-skipping-rank"
    module = Module(root, drift)
    module.allow_zero_length_dataloader_with_multiple_devices = True
    share = DataLoader(SAMPLES, 4, sampler=[] if dist.get_rank() else range(SIZE))
    options = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
    lightning_trainer(WriterCallback(root), **options).validate(module, share, verbose=False)
    for name, writing in (("nudged", {}), ("unchecked", {"model": False})):
        root = top / f"lightning-{name}"
        trainer(root, **writing).validate(Module(root, nudge), loader, verbose=False)
    if CAN_SHARD:
        root = top / "lightning-fsdp"
        sharded = trainer(root, strategy=pl.strategies.ModelParallelStrategy(2, 1))
        sharded.fit(Sharded(root), loader, loader)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with_the_trainer(folder)
    with_plain_loops(folder)
    with_lightning(folder)
    (folder / f"seen-{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()
