"""`make demo`: a 3-rank job with the aggregator beside it, checked against scikit-learn."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from sklearn import metrics
from torch.utils.data import DistributedSampler

from examples import train_digits

RANKS = 3
METRICS = ("accuracy", "f1_macro", "auroc", "log_loss")
OUTPUT = Path("build/demo")
PROGRAMS = Path(sys.executable).parent


def run_job(root: Path, weights: Path) -> dict[str, float]:
    """Returns the last epoch's metrics, as the daemon published them."""
    watch = subprocess.Popen([PROGRAMS / "aggregator", "watch", root, "-m", ",".join(METRICS)])
    try:
        launcher = [str(PROGRAMS / "torchrun"), "--nproc-per-node", str(RANKS)]
        launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
        launcher += ["--local-addr", "127.0.0.1"]
        job = [train_digits.__file__, str(root), "--weights", str(weights)]
        subprocess.run([*launcher, *job], check=True, env={**os.environ, "OMP_NUM_THREADS": "1"})
        for _ in range(600):
            for file in root.glob(f"eval/{train_digits.EPOCHS - 1}/*/metrics.json"):
                published = json.loads(file.read_text())
                if published["predictions_file"] != "pending":
                    return dict(published["metrics"])
            time.sleep(0.1)
        raise SystemExit("The aggregator published no result for the last epoch.")
    finally:
        time.sleep(0.2)  # lets it print the last epoch
        watch.terminate()
        watch.wait()


def with_sklearn(logits: torch.Tensor, target: torch.Tensor, rows: Sequence[int]) -> list[float]:
    probs, truth = logits[list(rows)].softmax(dim=1).numpy(), target[list(rows)].numpy()
    return [
        metrics.accuracy_score(truth, probs.argmax(axis=1)),
        metrics.f1_score(truth, probs.argmax(axis=1), average="macro"),
        metrics.roc_auc_score(truth, probs, multi_class="ovr"),
        metrics.log_loss(truth, probs),
    ]


def main() -> None:
    shutil.rmtree(OUTPUT, ignore_errors=True)
    weights = OUTPUT / "weights.pt"
    ours = run_job(OUTPUT / "digits", weights)

    model, (_, test_set) = train_digits.make_model(), train_digits.load_split()
    model.load_state_dict(torch.load(weights))
    images, target = test_set.tensors
    logits = model(images).detach()
    shares: list[list[int]] = [
        list(DistributedSampler(test_set, RANKS, rank, shuffle=False)) for rank in range(RANKS)
    ]
    whole, gathered = range(len(test_set)), [row for share in shares for row in share]
    found = [ours[name] for name in METRICS]
    expected = with_sklearn(logits, target, whole)

    table = Table("", "samples", *METRICS, title="The last epoch, four ways", box=None)
    for label, rows, values in (
        ("Gatherless, 3 ranks", whole, found),
        ("scikit-learn, whole set", whole, expected),
        ("rank 0 alone", shares[0], with_sklearn(logits, target, shares[0])),
        ("padded gather", gathered, with_sklearn(logits, target, gathered)),
    ):
        table.add_row(label, str(len(rows)), *(f"{value:.6f}" for value in values))
    Console().print("", table, "")
    gap = max(abs(a - b) for a, b in zip(found, expected, strict=True))
    if gap > 1e-9:
        raise SystemExit(f"Gatherless differs from scikit-learn by {gap:.1e}.")
    print(f"Gatherless equals scikit-learn: the largest difference is {gap:.1e}.")
    print("Its report:", flush=True)
    report = ["report", str(OUTPUT / "digits"), "-o", str(OUTPUT / "report.html")]
    subprocess.run([PROGRAMS / "aggregator", *report], check=True)


if __name__ == "__main__":
    main()
