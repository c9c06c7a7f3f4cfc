import numpy as np
import pytest

from aggregator import Metric, Undefined
from aggregator.metrics.registry import all_metrics
from aggregator.planning import plan
from tests.support.jobs import evaluate, only_result, write_ranks
from tests.support.metric_harness import check_metrics
from tests.support.processes import cli, json_lines

MODULE = """\
import pathlib, sys
pathlib.Path("imported").touch()

def largest(frame):
    print("not part of the JSON")
    return frame["x"].max()

def broken(frame):
    sys.exit("bye")
"""
RANKS = [[([0], {"x": [1.0]})], [([1], {"x": [3.0]})]]


def test_both_forms_pass_the_harness(root):
    def spread(frame):
        assert frame["index"].tolist() == list(range(50))
        return {"median": frame["x"].median(), "first": frame["extra"][0]["n"]}

    largest = Metric(
        "largest_norm",
        statistics=lambda rows, context: {"norm": np.abs(rows.array("v")).sum(axis=1)},
        reduce=lambda samples, context: samples["norm"].max(),
    )
    values = np.random.default_rng(0).normal(size=(50, 3))
    columns = {"x": values[:, 0], "v": values, "extra": [{"n": n + 5} for n in range(50)]}
    expected = {"spread/median": np.median(values[:, 0]), "spread/first": 5}
    expected["largest_norm"] = np.linalg.norm(values, 1, axis=1).max()
    check_metrics(root, columns, expected, metrics=[spread, largest])


def test_a_metric_that_raises_fails_alone(root):
    def undefined(frame):
        raise Undefined("Too few samples.")

    def not_a_number(frame):
        return "high"

    ragged = Metric("ragged", lambda rows, _: {"v": rows.array("v")}, lambda *_: 1)
    short = Metric("short", lambda *_: {"v": []}, lambda *_: 1)
    metrics = [undefined, not_a_number, ragged, short, "mean:x"]
    result = evaluate(root, {"x": [1.0, 3.0], "v": [[1], [1, 2]]}, metrics)
    assert [key for key, value in result.metrics.items() if value is not None] == ["mean:x"]
    assert result.notes["undefined"] == "Too few samples."
    assert "raised ValueError" in result.notes["not_a_number"]
    assert "one shape" in result.notes["ragged"]
    assert "0 values for 2 rows" in result.notes["short"]


def run_in(folder, root, *arguments, **options):
    (line,) = json_lines(cli("run", root, "--json", *arguments, cwd=folder, **options))
    return line


@pytest.mark.slow
def test_by_import_path_and_again_after_an_edit(root, tmp_path):
    write_ranks(root, RANKS, size=2)
    (tmp_path / "mine.py").write_text(MODULE)
    line = run_in(tmp_path, root, "-m", "mine:largest,mine:broken")
    assert line["metrics"] == {"mine:largest": 3, "mine:broken": None}
    (tmp_path / "mine.py").write_text(MODULE.replace("max()", "min() + 0"))
    (tmp_path / "config.toml").write_text("metrics = ['mine:largest']")
    assert run_in(root, root, "--config", tmp_path / "config.toml")["metrics"]["mine:largest"] == 1
    absent = cli("run", root, "-m", "mine:smallest", cwd=tmp_path)
    assert (absent.returncode, "Cannot import the metric 'mine:smallest'" in absent.stderr) == (
        2,
        True,
    )


@pytest.mark.parametrize("name", ["mine:largest", "biggest"], ids=["import-path", "entry-point"])
@pytest.mark.slow
def test_only_the_command_line_can_have_code_imported(root, tmp_path, name):
    (tmp_path / "mine.py").write_text(MODULE)
    (installed := tmp_path / "mine-1.0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text("[gatherless.metrics]\nbiggest = mine:largest\n")
    environment = {"PYTHONPATH": str(tmp_path)}
    write_ranks(root, RANKS, size=2, metrics=[name, "mean:x"])
    line = run_in(tmp_path, root, env=environment)
    assert line["metrics"] == {"mean:x": 2, name: None}
    assert "never imported" in line["notes"][name]
    assert not (tmp_path / "imported").exists()
    line = run_in(tmp_path, root, "-m", name, env=environment)
    assert (line["metrics"][name], line["notes"]) == (3, {})


def test_a_missing_extra_gives_its_command_and_is_tried_again(root, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(plan, "_version", lambda name: None)
        result = evaluate(root, {"pred": ["a b"], "target": ["a c"]}, "wer")
    assert "pip install 'rapidfuzz>=3.9' 'sacrebleu>=2.6,<3'" in result.notes["wer"]
    assert only_result(root, "wer").metrics == {"wer": 0.5}


def test_the_list_has_every_metric():
    names = [line.split("\t")[0] for line in cli("metrics").stdout.splitlines()]
    listed = {name.removesuffix("@K").replace("^K", "^") for name in names}
    assert listed == {metric.name for metric in all_metrics()} | {
        f"{kind}:COLUMN" for kind in ("mean", "sum", "nanmean", "median", "std", "stderr")
    }


@pytest.mark.slow
def test_a_path_means_that_very_file(root, tmp_path):
    write_ranks(root, RANKS, size=2)
    files = ["a/metrics.py", "b/metrics.py", "a/statistics.py", "main.py"]
    for number, file in enumerate(files):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(f"def score(frame): return {number}")
    names = [f"{file}:score" for file in files[:3]] + ["main:score"]
    found = run_in(tmp_path, root, "-m", ",".join(names))["metrics"]
    assert [found[name] for name in names] == [0, 1, 2, 3]


def test_two_functions_of_one_name_are_refused(root):
    with pytest.raises(ValueError, match="Two metrics are called '<lambda>'"):
        only_result(root, [lambda frame: 1, lambda frame: 2])


@pytest.mark.slow
def test_an_edit_to_a_module_that_the_metric_imports_is_noticed(root, tmp_path):
    write_ranks(root, RANKS, size=2)
    (tmp_path / "mine.py").write_text("from rules import score")
    (tmp_path / "rules.py").write_text("from cut import CUT\ndef score(frame): return CUT")
    for cut in (1, 20):
        (tmp_path / "cut.py").write_text(f"CUT = {cut}")
        assert run_in(tmp_path, root, "-m", "mine:score")["metrics"] == {"mine:score": cut}
    written = (root / "eval/0/a/metrics.json").stat().st_mtime_ns
    run_in(tmp_path, root, "-m", "mine:score")
    assert (root / "eval/0/a/metrics.json").stat().st_mtime_ns == written
