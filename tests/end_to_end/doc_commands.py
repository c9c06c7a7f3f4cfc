"""What the docs' commands must show or leave behind, by command and by flag."""

import json
import shlex
import shutil
from pathlib import Path
from urllib.request import urlopen

import numpy as np

from aggregator import aggregate
from tests.support import evaluations
from tests.support.jobs import write_ranks
from tests.support.processes import eventually

COLUMNS = {**evaluations.classification(), "loss": np.arange(400.0)}
COLUMNS["pred"] = COLUMNS["logits"].argmax(axis=1)
ACCURACY = float(np.mean(COLUMNS["pred"] == COLUMNS["target"]))
RUN = Path("evals/one-gpu")


def prepare(code):
    """One scored evaluation at step 3, and whatever else the command needs to have an effect."""
    for step in range(4) if "--keep-last" in code else [3]:
        evaluations.log(RUN, COLUMNS, 400, step=step)
    if "compare" in code:
        shutil.copytree(RUN, "evals/four-gpus")
    if ".error" in code:
        write_ranks(RUN, [[([0], {"x": [1.0]})]], size=2, step=4)  # fails, for a missing sample
    aggregate("evals")


def check(code, output):
    """`output` is both of the command's streams. Every command and flag needs an entry below."""
    for line in code.strip().splitlines():
        program, command, *words = shlex.split(line, comments=True)
        assert program == "aggregator", f"Nothing here knows what `{line}` should do."
        assert SHOWS[command] in output
        for flag, value in zip(words, [*words[1:], None], strict=True):
            if flag.startswith("-"):
                assert FLAGS[flag](value, output), (flag, value, output)


def _sliced(by, output):
    column, _, edges = by.partition(":")
    values = COLUMNS[column]
    groups = np.digitize(values, list(map(float, edges.split(",")))) if edges else values
    lines = [line for line in output.splitlines() if line.startswith(f"  {by}=")]
    counts = [int(line.split("samples=")[1].split()[0]) for line in lines]
    return counts == np.unique(groups, return_counts=True)[1].tolist()


def _scored(names, output):
    known = {"accuracy": ACCURACY, "my_metrics:worst_loss": 399}
    shown = dict(word.rsplit("=", 1) for word in output.splitlines()[0].split() if "=" in word)
    values = {name: float(shown[name]) for name in names.split(",")}
    return all(value == known.get(name, value) for name, value in values.items())


def _has_an_interval(_, output):
    low, high = json.loads(output.split("interval of accuracy: ")[1].splitlines()[0])
    return low < ACCURACY < high


def _written(file, _):
    text = Path(file).read_text()
    if file.endswith(".html"):
        return "<html" in text and str(ACCURACY) in text
    return text.split() == list(map(str, COLUMNS["pred"]))


def _served(_, output):
    (address,) = [word for word in output.split() if word.startswith("http://127.0.0.1:")]
    with urlopen(address, timeout=60) as page:
        return b"<html" in page.read()


def _piped(command, _):
    file = Path(command.split(">>")[1].strip())
    text = eventually(lambda: file.exists() and file.read_text())
    if ".error" in command:
        return text.strip() == aggregate("evals")[-1].error
    return json.loads(text)["metrics"]["accuracy"] == ACCURACY


def _charted(folder, _):
    return eventually(
        lambda: any(b"accuracy" in f.read_bytes() for f in Path(folder).rglob("ev*.*"))
    )


SHOWS = {
    "run": f" accuracy={ACCURACY:.6g} ",
    "watch": f" accuracy={ACCURACY:.6g} ",
    "status": "step 3: complete (samples 400, ranks 3",
    "compare": "Verdict: identical",
    "export": "Wrote 400 rows",
    "report": ".html",
    "clean": str(RUN),
}
FLAGS = {
    "--by": _sliced,
    "--metrics": _scored,
    "--memory": lambda _, output: f" accuracy={ACCURACY:.6g} " in output,
    "--ci": _has_an_interval,
    "--health": lambda _, output: output.count("\t134\t") == 3,
    "--step": lambda step, _: step == "3",
    "--column": lambda column, _: column == "pred",
    "-o": _written,
    "--keep-last": lambda n, output: (
        [f"{RUN}/eval/{step}/" in output for step in range(4)]
        == [step < 4 - int(n) for step in range(4)]
    ),
    "--dry-run": lambda *_: len(list(RUN.rglob("predictions.parquet"))) == 4,
    "--port": _served,
    "--command": _piped,
    "--tensorboard": _charted,
}
