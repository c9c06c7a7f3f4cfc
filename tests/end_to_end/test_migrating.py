"""docs/migrating.md is the input: its code is run, and its tables are the expected values."""

import json
import sys

import pytest
import torch
import torchmetrics
from torchmetrics.segmentation import MeanIoU

from aggregator import aggregate
from tests.end_to_end import migrating_job, migrating_lightning_job
from tests.support.docs import check_blocks_were_run
from tests.support.launch import GLOO
from tests.support.processes import REPOSITORY, run, torchrun
from writer import Writer, token_nll

N, C = 60, 5
LIGHTNING = migrating_lightning_job.BEFORE, migrating_lightning_job.AFTER


def table_under(heading):
    section = migrating_job.PAGE.split(f"# {heading}\n")[1].split("\n#")[0]
    lines = [line for line in section.splitlines() if line.startswith("| ")]
    assert len(lines) > 1
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[1:]]


@pytest.mark.slow
def test_the_loops_give_the_numbers_on_the_page(tmp_path):
    torchrun(3, migrating_job.__file__, env=GLOO, cwd=tmp_path)
    claimed = {row[0]: list(map(float, row[1:])) for row in table_under("Will the number change?")}
    targets = [i % migrating_job.CLASSES for i in range(migrating_job.SAMPLES)]
    padded = targets + targets[:2]
    for rank in range(3):
        report = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        check_blocks_were_run(__file__, [*report.pop("programs"), *LIGHTNING])
        assert report.pop("targets before") == padded[0::3] + padded[1::3] + padded[2::3]
        assert report.pop("targets after") == targets
        assert {name: [round(x, 4) for x in found] for name, found in report.items()} == claimed


@pytest.mark.slow
def test_the_ported_lightning_module_on_three_ranks_equals_the_old_one_on_one(tmp_path):
    command = [sys.executable, "-m", migrating_lightning_job.__name__]
    run(command, env={**GLOO, "PYTHONPATH": str(REPOSITORY)}, cwd=tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["before"].keys() == {"val/f1", "val/auroc"}
    assert report["after"] == pytest.approx(report["before"], rel=1e-6)
    assert (
        report["after file"] == report["before file"] == f"f1-{report['before']['val/f1']:.3f}.ckpt"
    )
    (result,) = aggregate(tmp_path / "evals")
    assert (result.world_size, result.samples, result.duplicates) == (3, 100, 2)


def case(task):
    """The Writer's task, its columns, and torchmetrics' arguments."""
    torch.manual_seed(0)
    if task == "classification":  # uneven classes, so that the averages differ
        target = torch.multinomial(torch.arange(1.0, C + 1), N, replacement=True)
        logits = torch.randn(N, C) + torch.eye(C)[target]
        return task, {"logits": logits, "target": target}, (logits, target)
    if task in ("binary", "multilabel"):
        target = torch.randint(2, (N,) if task == "binary" else (N, C))
        logits = torch.randn(target.shape) + 2 * target - 1
        declared = None if task == "binary" else task
        return declared, {"logits": logits, "target": target}, (logits, target)
    if task == "language model":
        logits, labels = torch.randn(N, 7, C), torch.randint(C, (N, 7))
        labels[::2, 4:] = -100
        return None, token_nll(logits, labels, shift=False), (logits, labels)
    if task == "regression":
        target = torch.randn(N)
        pred = target + torch.randn(N)
    elif task == "segmentation":
        target = torch.randint(C, (N, 4, 4))
        pred = torch.where(torch.rand(N, 4, 4) < torch.rand(N, 1, 1), target, 0)
    else:
        words = ["rain", "falls", "on", "the", "quiet", "Hills", "today"]
        said = torch.randint(len(words), (N, 9))
        heard = torch.where(torch.rand(N, 8) < 0.7, said[:, :8], 0)
        pred, target = ([" ".join(words[i] for i in row) for row in one] for one in (heard, said))
    return task, {"pred": pred, "target": target}, (pred, target)


def ours(root, task, name):
    declared, columns, _ = case(task)
    with Writer(root, size=N, task=declared, metrics=[name]) as writer:
        writer.log(list(range(N)), **columns)
    (result,) = aggregate(root)
    (value,) = result.metrics.values()
    return value


def theirs(task, expression):
    names = {"C": C, "MeanIoU": MeanIoU}
    for module in (torchmetrics, torchmetrics.classification, torchmetrics.text):
        names.update({name: getattr(module, name) for name in module.__all__})
    pred, target = case(task)[2]
    if "BLEU" in expression or "CHRF" in expression:
        target = [[one] for one in target]
    value = eval(expression, names)(pred, target)
    return float(value["rougeL_fmeasure"] if isinstance(value, dict) else value)


@pytest.mark.parametrize(
    ("task", "expression", "name"),
    [[cell.strip("`") for cell in row[:3]] for row in table_under("Names")],
)
@pytest.mark.sweep
def test_each_pair_of_names_gives_one_number(root, task, expression, name):
    expected = theirs(task, expression)
    assert expected != 0
    assert ours(root, task, name) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("task", "expression", "name"),
    [
        ("classification", "MulticlassAccuracy(C)", "accuracy"),
        ("classification", "F1Score('multiclass', num_classes=C)", "f1_macro"),
        ("multilabel", "MultilabelAccuracy(C)", "accuracy"),
        ("text", "100 * CHRFScore()", "chrf"),
        ("segmentation", "MeanIoU(C, input_format='index')", "miou"),
    ],
)
@pytest.mark.sweep
def test_the_names_that_the_page_warns_of_do_differ(root, task, expression, name):
    assert ours(root, task, name) != pytest.approx(theirs(task, expression), rel=1e-3)
