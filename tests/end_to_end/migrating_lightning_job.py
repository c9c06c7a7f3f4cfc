"""Runs the Lightning module of docs/migrating.md: as it was on one process, and ported on three."""

import json
from pathlib import Path

from tests.end_to_end.migrating_job import PAGE, code_in

SAMPLES, CLASSES = 100, 4
BEFORE, AFTER = code_in(PAGE.split("\n## In Lightning")[1].split("\n## ")[0])


def main():
    import lightning as L
    import torch
    import torchmetrics.classification

    torch.manual_seed(0)
    target = torch.randint(CLASSES, (SAMPLES,))
    dataset = torch.utils.data.TensorDataset(
        torch.randn(SAMPLES, CLASSES) + torch.eye(CLASSES)[target], target
    )
    loader = torch.utils.data.DataLoader(dataset, batch_size=8)

    class Base(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.ones(1))

        def forward(self, x):
            return x * self.scale

        def training_step(self, batch):
            return 0 * self.scale.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    report = {}
    launches = {"before": {}, "after": {"devices": 3, "strategy": "ddp_fork"}}
    for (when, launch), code in zip(launches.items(), (BEFORE, AFTER), strict=True):

        def trainer(launch=launch, when=when, **options):
            quiet = {"logger": False, "enable_progress_bar": False, "default_root_dir": when}
            return L.Trainer(accelerator="cpu", max_epochs=1, **quiet, **launch, **options)

        found = {**vars(torchmetrics.classification), "C": CLASSES, "__name__": "__main__"}
        found.update(LightningModule=Base, Trainer=trainer)
        found.update(MetricCollection=torchmetrics.MetricCollection)
        found.update(ModelCheckpoint=L.pytorch.callbacks.ModelCheckpoint)
        exec(code, found)
        found["trainer"].fit(found["Classifier"](), loader, loader)
        report[when] = {key: float(x) for key, x in found["trainer"].callback_metrics.items()}
        report[f"{when} file"] = Path(found["trainer"].checkpoint_callback.best_model_path).name
    Path("report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
