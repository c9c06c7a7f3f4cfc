"""Train on scikit-learn's digits with Lightning, and keep the checkpoint with the best macro F1.

python examples/lightning_digits.py evals/lightning --devices 3
"""

import argparse
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from writer.lightning import WriterCallback

HELD_OUT = 401  # neither 2 nor 3 ranks divide it, so Lightning's sampler pads with repeats


class Classifier(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        return nn.functional.cross_entropy(self.layers(x), y)

    def validation_step(self, batch: list[Tensor]) -> dict[str, Tensor]:
        x, y = batch
        return {"logits": self.layers(x), "target": y}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=2e-2)


def main(root: Path, devices: int) -> None:
    seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    train = DataLoader(TensorDataset(x[:-HELD_OUT], y[:-HELD_OUT]), 32, shuffle=True)
    held_out = DataLoader(TensorDataset(x[-HELD_OUT:], y[-HELD_OUT:]), 32)

    best = ModelCheckpoint(root / "checkpoints", monitor="val/f1_macro", mode="max")
    trainer = Trainer(
        accelerator="cpu",
        devices=devices,
        max_epochs=5,
        logger=False,
        callbacks=[
            WriterCallback(root, metrics=["accuracy", "f1_macro"], aggregate=True, wait=True),
            EarlyStopping("val/f1_macro", mode="max", patience=2),
            best,
        ],
    )
    trainer.fit(Classifier(), train, held_out)
    trainer.print(f"Best macro F1: {best.best_model_score:.4f}, in {best.best_model_path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--devices", type=int, default=2)
    main(**vars(parser.parse_args()))
