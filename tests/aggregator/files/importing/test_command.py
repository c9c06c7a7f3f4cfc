"""The flags of `aggregator import`, and what it leaves when it does not finish."""

import os
import re
import signal
import sys

import pytest

from aggregator import aggregate
from aggregator.files import importing
from tests.aggregator.files.importing.files import imported, jsonl, refusal, run_import
from tests.support.docs import BLOCKS, check_blocks_were_run
from tests.support.jobs import only_result
from tests.support.processes import PROGRAMS, cli, json_lines, run, watching

pytestmark = pytest.mark.slow

RECORDS = [{"id": n, "pred": n % 2, "target": 1} for n in range(4)]
ROWS = jsonl(RECORDS)


def test_repeats_that_differ_need_a_choice(root):
    retried = jsonl([{"id": 4, "error": "timeout"}]) + ROWS
    retried += jsonl([{**RECORDS[2], "pred": 1}, RECORDS[1], {**RECORDS[1], "id": 4}])
    said = refusal(root, retried)
    assert re.search(r"line 6: .*ids: 2, 4\).*`draw`", said), said
    assert "--repeats" not in said
    assert imported(root, retried, "--repeats", "last")["pred"] == [0, 1, 1, 1, 1]
    twice = ROWS + jsonl([{**RECORDS[2], "pred": 1}])
    assert imported(root, twice, "--repeats", "first")["pred"] == [0, 1, 0, 1]


def test_two_targets_are_never_chosen_between(root):
    said = refusal(root, ROWS + jsonl([{**RECORDS[2], "target": 0}]), "--repeats", "last")
    assert "line 5: id 2 has another target" in said


def test_a_record_with_no_pred_is_pointed_out(root):
    done = run_import(root, ROWS + jsonl([{"id": 4, "target": 1}]))
    assert re.search(r"no 'pred'. The first is .*line 5", done.stderr)
    assert only_result(root).metrics["accuracy"] == 0.4


def test_name_step_heads_and_swapped_names(root):
    flags = ["--name", "val/a", "--step", "7", "--task", "a=regression"]
    renames = ["--rename", "pred=a/target", "--rename", "target=a/pred"]
    assert imported(root, ROWS, *flags, *renames)["a/pred"] == [1] * 4
    result = only_result(root)
    assert (result.name, result.step, result.tasks) == ("val/a", 7, {"a": "regression"})
    assert result.coverage == "unverified"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--size", "6"], "the missing ids are 4, 5."),
        (["--size", "3"], "4 distinct ids, but --size is 3"),
        (["--rename", "prd=x"], "'prd', which no record has"),
        (["--rename", "pred"], "takes OLD=NEW"),
        (["--rename", "pred=target"], "two columns named 'target'"),
        (["--task", "clasification"], "Did you mean 'classification'"),
        (["--task", "text"], "--task 'text' needs string pred"),
        (["--name", ""], "--name must be"),
        (["absent.jsonl"], "Cannot read absent.jsonl"),
        (["."], "is not a file"),
    ],
)
def test_bad_usage(root, flags, message):
    assert message in refusal(root, ROWS, *flags)


def files_under(root):
    return sorted(root.rglob("*"))


@pytest.mark.parametrize("trouble", ["interrupt", "full disk", "growing file"])
def test_trouble_between_shards_leaves_nothing(root, monkeypatch, trouble):
    imported(root, ROWS)
    before, tables = files_under(root), importing._tables

    def troubled(*arguments):
        for table in tables(*arguments):
            yield table
            assert files_under(root) != before
            if trouble != "growing file":
                raise KeyboardInterrupt if trouble == "interrupt" else OSError("No space")
            with (root.parent / "in.jsonl").open("a") as file:
                file.write('{"id": 9}\n')

    monkeypatch.setattr(importing, "_tables", troubled)
    assert run_import(root, ROWS).returncode != 0
    assert files_under(root) == before


KILLED_AT_A_RECORD = """
import os, sys
from aggregator.cli import main
from writer.storage.folder import Folder

ending, number, create = sys.argv.pop(1), int(sys.argv.pop(1)), Folder.create
def killing(folder, name, data):
    if name.endswith(ending):
        os.kill(os.getpid(), number)
    create(folder, name, data)
Folder.create = killing
main()
"""


def test_a_kill_leaves_the_earlier_evaluation_or_a_whole_new_one(root):
    imported(root, ROWS)
    before = files_under(root)
    (file := root.parent / "new.jsonl").write_text(jsonl(RECORDS[:3]))

    def killed(ending, number):
        flags = [ending, int(number), "import", file, "--into", root, "--id", "id"]
        done = run([sys.executable, "-c", KILLED_AT_A_RECORD, *flags], check=False)
        assert done.returncode != 0
        assert "Traceback" not in done.stderr

    killed("marker.json", signal.SIGTERM)
    assert files_under(root) == before
    with watching(root) as daemon:
        assert daemon.next()["samples"] == 4
        killed("marker.json", signal.SIGKILL)
        (status,) = json_lines(cli("status", root, "--all", "--json"))
        assert (status["state"], status["samples"]) == ("complete", 4)
        killed("attempt.json", signal.SIGKILL)
        assert daemon.next()["samples"] == 3
    assert only_result(root).samples == 3


@pytest.mark.usefixtures("server")
def test_into_a_bucket(tmp_path):
    (file := tmp_path / "in.jsonl").write_text(ROWS)
    for _ in range(2):
        assert cli("import", file, "--into", "s3://evals/a", "--id", "id").returncode == 0
    (result,) = aggregate("s3://evals/a")
    assert (result.metrics["accuracy"], result.array("pred").tolist()) == (0.5, [0, 1, 0, 1])


def test_the_example_in_the_docs(tmp_path):
    (block,) = [one for one in BLOCKS if one.heading == "An inference server's JSONL"]
    sample = block.page.read_text().split("```text\n")[1].split("```")[0]
    (tmp_path / "answers.jsonl").write_text(sample)
    path = {"PATH": f"{PROGRAMS}:{os.environ['PATH']}"}
    output = run(["sh", "-ec", block.code], cwd=tmp_path, env=path).stdout
    assert "exact_match=0.5" in output
    assert list(only_result(tmp_path / "evals").to_pandas()) == ["index", "target", "pred"]
    check_blocks_were_run(__file__, [block.code])
