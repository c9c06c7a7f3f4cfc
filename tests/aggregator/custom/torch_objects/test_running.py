"""The user's object and process are left alone, and the command line runs objects too."""

import sys
import threading
from pathlib import Path

import pytest
import torch
import torchmetrics as tm
from torchmetrics import classification as c

from tests.support.docs import BLOCKS, check_blocks_were_run
from tests.support.jobs import evaluate, share_out, write_ranks
from tests.support.processes import cli, json_lines, run, torchrun

BINARY = {"probs": torch.tensor([0.2, 0.6, 0.7, 0.9]), "target": torch.tensor([0, 1, 0, 1])}


def test_earlier_state_is_neither_counted_nor_changed(root):
    curves = tm.MetricCollection([c.BinaryAUROC(), c.BinaryAveragePrecision()])
    shared = tm.wrappers.BinaryTargetTransformer(curves)
    best, probs = tm.MinMaxMetric(c.BinaryAccuracy()), torch.rand(2, requires_grad=True).sort()[0]
    for metric in (shared, shared, best):
        metric.update(probs * 0 + torch.tensor([0.1, 0.9]), torch.tensor([0, 1]))
    best.compute()
    random_state = torch.get_rng_state()
    found = evaluate(root, BINARY, {"shared": shared, "best": best}).metrics
    assert (found["shared/BinaryAUROC"], found["best/max"]) == (0.75, 0.75)
    assert (shared.compute()["BinaryAUROC"], best.compute()["raw"]) == (1, 1)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_class_and_an_object_that_cannot_be_copied_are_refused(root, tmp_path):
    with pytest.raises(ValueError, match="BinaryAccuracy is a class"):
        evaluate(tmp_path / "class", BINARY, c.BinaryAccuracy)
    metric = c.BinaryAccuracy()
    metric.lock = threading.Lock()
    with pytest.raises(ValueError, match="Cannot copy the BinaryAccuracy object"):
        evaluate(root, BINARY, metric)


LIVE_JOB = """
import sys, torch.distributed as dist, torchmetrics as tm
from torchmetrics.classification import BinaryAccuracy
from aggregator import aggregate

class Hidden(tm.Metric):
    def __init__(self):
        super().__init__()
        self.inner = [BinaryAccuracy(dist_sync_on_step=True)]
    def update(self, preds, target):
        self.inner[0](preds, target)
    def compute(self):
        return self.inner[0].compute()

dist.init_process_group("gloo")
group = dist.new_group()
if dist.get_rank() == 0:
    wrapped = tm.MinMaxMetric(BinaryAccuracy(process_group=group))
    (result,) = aggregate(sys.argv[1], {"wrapped": wrapped, "hidden": Hidden()})
    print("found", result.metrics["wrapped/raw"], result.metrics["hidden"])
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_rank_0_of_a_live_job_needs_no_other_rank(root, tmp_path):
    evaluate(root, BINARY)
    (tmp_path / "job.py").write_text(LIVE_JOB)
    assert "found 0.75 0.75" in torchrun(2, tmp_path / "job.py", root).stdout


@pytest.mark.slow
def test_the_docs_collection_by_import_path_and_as_an_object(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, call, command = (one.code for one in BLOCKS if one.page.name == "torchmetrics.md")
    Path("my_metrics.py").write_text(module + "suite.add_metrics({'no': F1Score(task='binary')})")
    torch.manual_seed(0)
    logits, target = torch.randn(40, 10), torch.arange(40) % 10
    columns = {"logits": logits, "target": target, "late": torch.arange(40) >= 20}
    write_ranks("evals", share_out(columns, range(40), 3, 8), size=40)
    names = {}
    exec(module + call, names)
    suite = names["suite"]
    assert names["result"].metrics == {k: float(v) for k, v in suite(logits, target).items()}

    more = ["--json", "--by", "late", "--ci", "--resamples", "5"]
    (found,) = json_lines(cli(*command.split()[1:], *more))
    key = "my_metrics:suite/val_accuracy"
    assert found["metrics"][key] == names["result"].metrics["val_accuracy"]
    late = float(suite(logits[20:], target[20:])["val_accuracy"])
    assert found["slices"]["late"][1]["metrics"][key] == late
    assert found["intervals"][key][0] < found["intervals"][key][1]
    assert found["metrics"]["my_metrics:suite/val_no"] is None
    check_blocks_were_run(__file__, [module, call, command])


@pytest.mark.slow
@pytest.mark.fresh
def test_the_aggregator_needs_no_torch_until_an_object_is_named(root):
    evaluate(root, BINARY)
    program = f"""
import sys, aggregator, aggregator.cli
(result,) = aggregator.aggregate({str(root)!r}, ["auroc", len])
print(result.metrics["len"], {{"torch", "torchmetrics"}} & sys.modules.keys())
"""
    assert run([sys.executable, "-c", program]).stdout.strip() == "4.0 set()"
