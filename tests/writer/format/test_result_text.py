import dataclasses
import json

import pytest

from aggregator import aggregate
from tests.support.jobs import write_ranks
from tests.support.processes import cli, json_lines
from writer import Writer
from writer.format.result_text import format_number, group_notes

THIRD_RIGHT = [[([0, 1, 2], {"pred": [0, 1, 1], "target": [0, 0, 0]})]]
HEADLINE = "evals eval step 0: complete (samples 3, ranks 1, repeats dropped 0, coverage verified)"
NO_SCORES = "  note on auroc, log_loss: It needs a column logits or probs."


@pytest.fixture
def result(root):
    write_ranks(root, THIRD_RIGHT, size=3, metrics="accuracy,auroc,log_loss")
    return aggregate(root)[0]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (2 / 3, "0.666667"),
        (1.0, "1"),
        (12345678.0, "12345678"),
        (1e300, "1e+300"),
        (1 - 1e-7, "0.9999999"),
        (1 - 1e-16, "1"),
        (None, "null"),
    ],
)
def test_numbers(value, text):
    assert format_number(value) == text


def test_notes_are_merged_whole():
    shared = "3 rows have no answer. They count as wrong."
    notes = {"a": f"Class 1 is absent. {shared}", "b": shared, "c": shared}
    assert group_notes(notes) == {"a": notes["a"], "b, c": shared}
    many = dict.fromkeys(map(str, range(1000)), "It isn't\nthere")
    assert group_notes(many) == {"0, 1, 2, 3, 4, 5, 6, 7 and 992 more": "It isn't\nthere"}


def test_a_pipe_has_six_digits_and_json_has_all(root, result):
    values = "accuracy=0.333333 auroc=null log_loss=null"
    assert cli("run", root).stdout.splitlines() == [f"{HEADLINE} {values}", NO_SCORES]
    (line,) = json_lines(cli("run", root, "--json"))
    assert (line["metrics"]["accuracy"], [*line["notes"]]) == (1 / 3, ["auroc", "log_loss"])
    assert line["signatures"]["accuracy"].startswith("task=classification")
    assert line["signatures"]["auroc"] == "not computed"
    assert "signatures" not in json.loads(next(root.rglob("metrics.json")).read_text())


def test_only_a_failure_is_an_error(root, tmp_path):
    Writer(root, size=2, rank=0, world_size=2, attempt="a").close()
    for done in (cli("run", root), cli("export", root, "-o", tmp_path / "pred.txt")):
        said = done.stdout + done.stderr
        assert ("rank 1" in said, "error" in said.replace(str(tmp_path), "")) == (True, False)
    write_ranks(root, THIRD_RIGHT, size=4, step=1)
    assert "step 1: failed\n  error: " in cli("run", root).stdout


def test_a_result_prints_as_a_short_table(result):
    rows = ["  accuracy  0.333333", "  auroc     null", "  log_loss  null"]
    assert repr(result).splitlines() == [HEADLINE, *rows, NO_SCORES]
    assert "<tr><th>accuracy</th><td>0.333333</td></tr>" in result._repr_html_()
    long = dataclasses.replace(result, metrics={f"f1/{n}": 0.5 for n in range(1000)}, notes={})
    assert str(long).splitlines()[21:] == ["  and 980 more in .metrics"]


def test_a_users_text_stays_text(result):
    text = "<img src=x>\x1b[2J"
    odd = dataclasses.replace(result, name=text, metrics={text: None}, notes={text: text})
    assert repr(odd).count(r"<img src=x>\x1b[2J") == 4
    assert odd._repr_html_().count(r"&lt;img src=x&gt;\x1b[2J") == 4
