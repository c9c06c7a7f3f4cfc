"""The recipe of docs/training.md under torchrun: killed, restarted, and taken back to its best."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from sklearn.metrics import accuracy_score, log_loss

from examples import training_loop
from examples.training_loop import HELD_OUT, PATIENCE, load_split, make_model
from tests.support.docs import check_blocks_were_run
from tests.support.processes import PROGRAMS, cli, eventually, json_lines, started, torchrun

pytestmark = pytest.mark.slow


def curves_of(folder):
    printed = json_lines(cli("run", folder / "evals", "--json", "--no-predictions"))
    results = [SimpleNamespace(**one) for one in printed]
    assert {(one.state, one.samples) for one in results} == {("complete", HELD_OUT)}
    return {name: {one.step: one for one in results if one.name == name} for name in ("raw", "ema")}


def check_checkpoint(path, curves):
    """Its weights, scored by scikit-learn in one process, give the numbers of its epoch."""
    checkpoint, (x, y) = torch.load(path), load_split()[1].tensors
    epoch = checkpoint["progress"][0]
    raw = make_model()
    for name, model in (("raw", raw), ("ema", torch.optim.swa_utils.AveragedModel(raw))):
        model.load_state_dict(checkpoint[name])
        probs = model.eval()(x).detach().double().softmax(1)
        metrics = curves[name][epoch].metrics
        assert metrics["accuracy"] == accuracy_score(y, probs.argmax(1))
        assert metrics["log_loss"] == pytest.approx(log_loss(y, probs), rel=1e-5)
    return epoch


def best_of(curve):
    return min(curve, key=lambda step: curve[step].metrics["log_loss"])


def test_it_is_killed_and_restarted(tmp_path):
    job, last, best = (training_loop.__file__, tmp_path), tmp_path / "last.pt", tmp_path / "best.pt"
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    with started([PROGRAMS / "torchrun", *rendezvous, "--nproc-per-node=2", *job]) as process:
        eventually(lambda: process.poll() is not None or (tmp_path / "evals/raw/3").exists())
        process.terminate()
        output, errors = process.communicate(timeout=120)
    assert "Stopped" not in output
    assert last.exists(), errors

    done = torchrun(2, *job)
    curves = curves_of(tmp_path)
    last_epoch, best_epoch = check_checkpoint(last, curves), check_checkpoint(best, curves)
    assert re.search(rf"after epoch {last_epoch}. The best is epoch {best_epoch}:", done.stdout)
    assert (best_epoch, last_epoch) == (best_of(curves["ema"]), best_epoch + PATIENCE)
    assert curves["raw"][1].launch != curves["raw"][last_epoch].launch

    optimizer = torch.optim.SGD(make_model().parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    for epoch in range(1, last_epoch + 1):
        scheduler.step(curves["raw"][epoch].metrics["log_loss"])
    rate = torch.load(last)["adam"]["param_groups"][0]["lr"]
    assert rate == optimizer.param_groups[0]["lr"] < 0.01

    for name, curve in curves.items():
        assert list(curve) == list(range(1, last_epoch + 1))
        files = list((tmp_path / "evals" / name).glob("*/*/*.parquet"))
        assert not [one for one in files if one.name == "predictions.parquet"]
        kept = {step for step, one in curve.items() if list(Path(one.path).glob("*.parquet"))}
        assert kept == {best_of(curve), last_epoch - 1, last_epoch}

    torchrun(2, *job, "--restart-from", best, "--epochs", best_epoch + 2)
    curves = curves_of(tmp_path)
    assert check_checkpoint(last, curves) == best_epoch + 2
    assert list(curves["raw"]) == list(curves["ema"]) == list(range(1, best_epoch + 3))
    check_blocks_were_run(__file__, [Path(training_loop.__file__).read_text()])
