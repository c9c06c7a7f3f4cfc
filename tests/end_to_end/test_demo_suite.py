import re
import sys

import pytest
import scipy.stats

import aggregator
from tests.support.docs import check_blocks_were_run
from tests.support.processes import REPOSITORY, run

pytestmark = pytest.mark.slow
SOURCES = ["demo_suite.py", "suite/suite.toml", "suite/judge.py"]


def is_right(task, pred, target):
    if task == "capitals":
        return target.lower() in pred.lower()
    return re.findall(r"\d+", pred)[-1:] == [target]


def test_with_no_model_hub(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "no-models")}
    command = [sys.executable, "-m", "examples.demo_suite"]
    output = run(command, cwd=tmp_path, env={"PYTHONPATH": str(REPOSITORY), **offline}).stdout
    assert "Using a tiny local model" in output
    commands = "\n".join(re.findall(r"^\$ (.+)", output, re.MULTILINE))
    sources = [(REPOSITORY / "examples" / file).read_text() for file in SOURCES]
    check_blocks_were_run(__file__, [commands, *sources])
    early, *_, compared = output.split("\n$ ")[1:]
    assert re.search(r"sums step 40 .*: partial \(samples 24,", early)
    assert "interval of exact_match(extract=number)" in early
    assert "exact_match(extract=number)" in compared
    assert "mean:names_the_city" in compared

    folder = tmp_path / "build/demo-suite"
    table = aggregator.table(folder / "evals").set_index(["run", "step"])
    assert list(table.index) == [("original", 0), ("pruned", 20), ("pruned", 40)]
    columns = {"sums": "exact_match(extract=number)", "capitals": "mean:names_the_city"}
    latex = (folder / "table.tex").read_text()
    for run_name, step in table.index:
        assert re.search(rf"^{run_name} & {step} &", latex, re.MULTILINE)
        for task, metric in columns.items():
            (result,) = aggregator.aggregate(folder / "evals" / run_name / task / str(step))
            rows = result.to_pandas()
            right = [is_right(task, row.pred, row.target) for row in rows.itertuples()]
            cell = table.loc[(run_name, step), [f"{task}/{metric}", f"{task}/{metric} stderr"]]
            assert list(cell) == pytest.approx([sum(right) / 48, scipy.stats.sem(right)])
    assert table["average"].max() > 0  # or a table of zeros would pass
