"""docs/tutorial.md is the input: its code is run, and its output blocks are the expected output."""

import os
import pty
import re
import runpy
from contextlib import suppress
from importlib import metadata

import numpy as np
import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from sklearn import metrics
from torchmetrics.functional.classification import multiclass_calibration_error

from tests.support.docs import check_blocks_were_run
from tests.support.launch import GLOO
from tests.support.processes import PROGRAMS, REPOSITORY, run

pytestmark = pytest.mark.slow

PAGE = (REPOSITORY / "docs/tutorial.md").read_text()
MARK = "<!-- run by tests/end_to_end/test_tutorial.py -->\n"
SCRIPTS = re.findall(rf"{MARK}```python\n(# (\S+)\n.*?)```", PAGE, re.DOTALL)
COMMANDS = re.findall(rf"{MARK}```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", PAGE, re.DOTALL)
# torchrun reads its flags from these too, so the page's commands get a free loopback port.
LOOPBACK = {
    "PET_RDZV_BACKEND": "c10d",
    "PET_RDZV_ENDPOINT": "127.0.0.1:0",
    "PET_LOCAL_ADDR": "127.0.0.1",
    **GLOO,
}


@pytest.fixture
def folder(tmp_path):
    """The reader's folder, with the page's scripts in it."""
    folder = tmp_path / "tutorial"
    folder.mkdir()
    for code, name in SCRIPTS:
        (folder / name).write_text(code)
    return folder


def installed_by(*requirements):
    """The names of the distributions that `pip install` would bring."""
    pending, seen = list(map(Requirement, requirements)), set()
    while pending:
        wanted = pending.pop()
        name = canonicalize_name(wanted.name)
        for extra in ("", *wanted.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                needs = map(Requirement, metadata.requires(name) or [])
                pending += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


@pytest.fixture
def environment(tmp_path):
    """Variables under which Python can import only what the page has the reader install."""
    (extras,) = re.findall(r'^pip install "\.(\[.+\])"$', PAGE, re.MULTILINE)
    installed = installed_by("torch", f"gatherless{extras}")
    hidden = [
        module
        for module, owners in metadata.packages_distributions().items()
        if installed.isdisjoint(map(canonicalize_name, owners))
    ]
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({hidden}))\n"
    )
    return {
        "PATH": f"{PROGRAMS}:{os.environ['PATH']}",
        "PYTHONPATH": f"{tmp_path}:{REPOSITORY}",
        "TERM": "dumb",
        **LOOPBACK,
    }


def on_a_terminal(commands, **options):
    """What the commands print. The aggregator draws its tables only on a terminal."""
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as output:
        with open(terminal, "wb") as stdout:
            run(["sh", "-ec", commands], stdout=stdout, **options)
        printed = b""
        with suppress(OSError):  # how Linux reports the end of a terminal's output
            while chunk := output.read(4096):
                printed += chunk
    return printed.decode()


def words(output):
    """The output without its spacing, table rules and random ids, and with fractions as floats."""
    output = re.sub(r"\b[0-9a-f]{12}\b", "random", output).replace("─", "")
    return [float(word) if re.fullmatch(r"\d\.\d+", word) else word for word in output.split()]


@pytest.mark.fresh
def test_the_commands_print_what_the_page_shows(folder, environment):
    assert len(SCRIPTS) + len(COMMANDS) == PAGE.count(MARK)
    assert sum(bool(shown) for _, shown in COMMANDS) == PAGE.count("```text")
    absent = run(["python", "-c", "import sklearn"], env=environment, check=False)
    assert "ModuleNotFoundError" in absent.stderr
    for commands, shown in COMMANDS:
        printed = on_a_terminal(commands, cwd=folder, env=environment)
        if shown:
            assert words(printed) == pytest.approx(words(shown), abs=2e-6), printed
    check_blocks_were_run(__file__, [code for code, _ in [*SCRIPTS, *COMMANDS]])
    report = (folder / "report.html").read_text()
    for name in ("balanced_accuracy", "height/mae", "pass@4"):
        assert name in report


def test_the_pages_numbers_are_those_of_one_process(folder):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        toy = runpy.run_path(str(folder / "toy.py"))
        x, y = toy["dataset"].tensors
        logits, draws = toy["model"](x), []
        for draw in range(4):
            torch.manual_seed(draw)
            draws.append((torch.multinomial(logits.softmax(1), 1)[:, 0] == y).numpy())
    probs, pred = logits.double().softmax(1), logits.argmax(1)
    expected = {
        "accuracy": metrics.accuracy_score(y, pred),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, pred),
        "f1_macro": metrics.f1_score(y, pred, average="macro"),
        "log_loss": metrics.log_loss(y, probs),
        "ece": multiclass_calibration_error(probs, y, 3).item(),
        "auroc": metrics.roc_auc_score(y, probs, multi_class="ovr"),
        "average_precision": metrics.average_precision_score(np.eye(3)[y], probs),
        "label/accuracy": metrics.accuracy_score(y, pred),
        "height/mae": metrics.mean_absolute_error(x[:, 0], logits[:, 0] / 4),
        "pass@1": np.mean(draws),
        "pass@4": np.any(draws, axis=0).mean(),
    }
    rows = re.findall(r"^  (\S+) +(\d\.\d+)$", PAGE, re.MULTILINE)
    assert {name: float(value) for name, value in rows} == pytest.approx(expected, abs=2e-6)
    assert f"The accuracy is {expected['accuracy']:g}," in PAGE
    padded = np.resize((pred == y).numpy(), 102)
    assert f"accuracy {padded.mean():.4f} over 102 samples" in PAGE
