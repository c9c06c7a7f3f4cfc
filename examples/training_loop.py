"""A whole DDP training loop: EMA, a scheduler, early stopping, checkpoints and restarts.

torchrun --standalone --nproc-per-node 2 examples/training_loop.py runs/digits

Stop it at any time, and the same command carries on. docs/training.md explains each part.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from writer import Writer, indexed

HELD_OUT = 401
PATIENCE = 3  # training stops after this many epochs with no new best


def load_split() -> tuple[TensorDataset, TensorDataset]:
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    return TensorDataset(x[:-HELD_OUT], y[:-HELD_OUT]), TensorDataset(x[-HELD_OUT:], y[-HELD_OUT:])


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))


@torch.no_grad()
def evaluate(model: nn.Module, loader: Any, root: Path, name: str, epoch: int) -> Writer:
    model.eval()
    for buffer in model.buffers():  # each rank has its own BatchNorm statistics until now
        dist.broadcast(buffer, src=0)
    with Writer(
        root,
        size=len(loader.dataset),
        model=model,
        name=name,
        step=epoch,
        metrics=["log_loss", "accuracy"],
        aggregate=["--keep-last", "2", "--no-predictions"],
    ) as writer:
        for index, (x, y) in indexed(loader):
            writer.log(index, logits=model(x), target=y)
    return writer


def loss_of(writer: Writer) -> float:
    """Rank 0 reads the result, and every rank returns the same number."""
    loss: list[Any] = [dist.get_rank() == 0 and writer.result(timeout=600).metrics["log_loss"]]
    dist.broadcast_object_list(loss)
    return float(loss[0])


def save(checkpoint: dict[str, Any], path: Path) -> None:
    """A job that is killed while it saves leaves the earlier file whole."""
    if dist.get_rank() == 0:
        torch.save(checkpoint, path.with_suffix(".tmp"))
        path.with_suffix(".tmp").replace(path)


def main(folder: Path, epochs: int, restart_from: Path | None) -> None:
    dist.init_process_group("gloo")
    train_set, held_out = load_split()
    shuffler: DistributedSampler[int] = DistributedSampler(train_set)
    train_loader = DataLoader(train_set, 32, sampler=shuffler)
    loader = DataLoader(held_out, 64, sampler=DistributedSampler(held_out, shuffle=False))

    model = make_model()
    parallel = nn.parallel.DistributedDataParallel(model)
    # DDP has just given every rank the same weights, so the averages start alike too.
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))  # type: ignore[no-untyped-call]
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    parts: dict[str, Any] = {"raw": model, "ema": ema, "adam": optimizer, "scheduler": scheduler}

    epoch, best_epoch, best_loss = 0, 0, math.inf
    if restart_from or (folder / "last.pt").exists():
        checkpoint = torch.load(restart_from or folder / "last.pt")  # on every rank
        epoch, best_epoch, best_loss = checkpoint["progress"]
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])

    while epoch < epochs and epoch - best_epoch < PATIENCE:
        epoch += 1
        shuffler.set_epoch(epoch)
        model.train()
        for x, y in train_loader:
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(parallel(x), y))
            optimizer.step()
            ema.update_parameters(model)

        of_raw = evaluate(model, loader, folder / "evals", "raw", epoch)
        of_ema = evaluate(ema, loader, folder / "evals", "ema", epoch)
        scheduler.step(loss_of(of_raw))
        if (loss := loss_of(of_ema)) < best_loss:
            best_epoch, best_loss = epoch, loss
        checkpoint = {name: part.state_dict() for name, part in parts.items()}
        checkpoint["progress"] = epoch, best_epoch, best_loss
        if best_epoch == epoch:
            save(checkpoint, folder / "best.pt")
        save(checkpoint, folder / "last.pt")

    if dist.get_rank() == 0:
        print(f"Stopped after epoch {epoch}. The best is epoch {best_epoch}: {best_loss:.4f}.")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoints and the evaluations")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--restart-from", type=Path, help="a checkpoint other than the last")
    main(**vars(parser.parse_args()))
