import csv
import json
import os
import pty
import sys
import threading
from contextlib import suppress

import pandas as pd
import pytest

from tests.support.jobs import evaluate, write_ranks
from tests.support.processes import PROGRAMS, cli, eventually, json_lines, run, started
from writer import Writer
from writer.commit import flusher

HALF_RIGHT = [[([rank], {"pred": [rank], "target": [1]})] for rank in range(2)]


def test_json_has_the_documented_fields(root):
    write_ranks(root, HALF_RIGHT, size=2, step=4)
    done = cli("run", root, "--json", "--metrics", "accuracy,auroc")
    (line,) = json_lines(done)
    expected = {
        "run": "evals",
        "name": "eval",
        "step": 4,
        "attempt": "a",
        "state": "complete",
        "world_size": 2,
        "samples": 2,
        "duplicates": 0,
        "coverage": "verified",
        "error": None,
        "metrics": {"accuracy": 0.5, "auroc": None},
        "notes": {"auroc": "It needs a column logits or probs."},
        "predictions": str(root / "eval/4/a/predictions.parquet"),
    }
    assert (done.returncode, {key: line[key] for key in expected}) == (0, expected)


def test_exit_status(root):
    assert cli("run", root).returncode == 3
    write_ranks(root, HALF_RIGHT, size=2)
    assert cli("status", root).returncode == 3
    assert cli("run", root).returncode == cli("status", root).returncode == 0
    typo = cli("run", root, "--metrics", "acuracy")
    assert (typo.returncode, "Did you mean 'accuracy'" in typo.stderr) == (2, True)
    assert cli("run", root / "eval/0/a/metrics.json").returncode == 2
    Writer(root, size=2, step=1, rank=0, world_size=2, attempt="a").close()
    assert cli("run", root, "--wait", "0.1").returncode == 3
    write_ranks(root, HALF_RIGHT, size=3, step=2)
    done = cli("run", root, "--json")
    assert done.returncode == 1
    assert [line["state"] for line in json_lines(done)] == ["complete", "waiting", "failed"]


def test_all_adds_superseded_attempts(root):
    for attempt in "ba":
        write_ranks(root, HALF_RIGHT, size=2, attempt=attempt)
    assert [line["attempt"] for line in json_lines(cli("run", root, "--json"))] == ["a"]
    lines = json_lines(cli("run", root, "--json", "--all"))
    assert [(line["attempt"], line["state"]) for line in lines] == [
        ("b", "superseded"),
        ("a", "complete"),
    ]


def test_no_predictions(root):
    write_ranks(root, HALF_RIGHT, size=2)
    assert json_lines(cli("run", root, "--json", "--no-predictions"))[0]["predictions"] is None
    assert not list(root.rglob("predictions.parquet"))
    assert len(pd.read_parquet(json_lines(cli("run", root, "--json"))[0]["predictions"])) == 2


def test_wait_outlasts_a_late_job_and_a_late_shard(root, tmp_path):
    write_ranks(tmp_path / "elsewhere", HALF_RIGHT, size=2)
    shard = next((tmp_path / "elsewhere").rglob("rank-00001.*.parquet"))
    hidden = shard.rename(tmp_path / shard.name)
    threading.Timer(1, (tmp_path / "elsewhere").rename, [root]).start()
    threading.Timer(2, hidden.rename, [root / "eval/0/a" / shard.name]).start()
    assert json_lines(cli("run", root, "--json", "--wait", "100"))[0]["metrics"]["accuracy"] == 0.5


def test_status_shows_unfinished_ranks(root, monkeypatch):
    monkeypatch.setattr(flusher, "PROGRESS_SECONDS", 0.02)
    monkeypatch.setattr("socket.gethostname", lambda: "node-7")
    with Writer(root, size=9, rank=1, world_size=2, attempt="a") as writer:
        writer.log([1, 2, 3], x=[1, 2, 3])
        eventually(lambda: any('"rows": 3' in f.read_text() for f in root.rglob("*.progress.json")))
        text = cli("status", root).stdout
        (line,) = json_lines(cli("status", root, "--json"))
    assert "rank 0: not started" in text
    assert "rank 1 on node-7: running, 3 rows" in text
    assert [(rank["host"], rank["rows"]) for rank in line["ranks"]] == [(None, 0), ("node-7", 3)]


def test_plain_lines_in_a_pipe_and_a_table_on_a_terminal(root):
    write_ranks(root, HALF_RIGHT, size=2, name="[red]x", buffer_bytes=1)
    controller, terminal = pty.openpty()
    screen = b""
    command = [PROGRAMS / "aggregator", "run", root]
    with started(command, {"TERM": "xterm"}, stdout=terminal, stderr=terminal), suppress(OSError):
        os.close(terminal)
        while chunk := os.read(controller, 4096):
            screen += chunk
    os.close(controller)
    for part in ("Reading shards", "[red]x step 0", "─", "accuracy"):
        assert part in screen.decode()
    piped = cli("run", root).stdout
    assert "accuracy=0.5" in piped
    assert piped.isascii()
    assert "\x1b" not in piped


def test_the_aggregator_imports_no_heavy_library(root):
    evaluate(root / "warm", {"x": [1.0]})
    write_ranks(root, [[([0, 1], {"logits": [[0.0, 1, 2]] * 2, "target": [0, 1]})]] * 2, size=2)
    script = "import sys, aggregator; aggregator.aggregate(sys.argv[1]); print(*sys.modules)"
    modules = set(run([sys.executable, "-c", script, root]).stdout.split())
    assert "pyarrow" in modules
    assert not modules & {"torch", "pandas", "sklearn", "scipy"}


class TestExport:
    TEXTS = ("b\nc\u2028d", "=1+1", 'кот, "x"')

    @pytest.fixture(autouse=True)
    def _evaluation(self, root):
        batch = {"pred": self.TEXTS[::-1], "line": [0, 2, 1], "score": [[0.5], [-1.0], []]}
        write_ranks(root, [[([2, 1, 0], batch)]], size=3)

    def test_one_line_a_sample(self, root, tmp_path):
        done = cli("export", root, "--column", "pred", "-o", tmp_path / "out.txt")
        assert (tmp_path / "out.txt").read_text().splitlines() == [r"b\nc\nd", *self.TEXTS[1:]]
        assert "1 held line breaks" in done.stderr

    def test_order_by(self, root, tmp_path):
        cli("export", root, "--column", "score", "--order-by", "line", "-o", tmp_path / "out.txt")
        assert (tmp_path / "out.txt").read_text() == "[0.5]\n[]\n[-1.0]\n"

    def test_json_lines_and_parquet_keep_the_text(self, root, tmp_path):
        for name in ("out.jsonl", "out.parquet"):
            cli("export", root, "--column", "pred", "-o", tmp_path / name)
        expected = [{"index": index, "pred": text} for index, text in enumerate(self.TEXTS)]
        assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == expected
        assert pd.read_parquet(tmp_path / "out.parquet").to_dict("records") == expected

    def test_csv_cells_cannot_become_formulas(self, root, tmp_path):
        cli("export", root, "-o", tmp_path / "out.csv")
        with open(tmp_path / "out.csv", newline="", encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        assert [row["pred"] for row in rows] == [self.TEXTS[0], "'=1+1", self.TEXTS[2]]
        assert rows[1]["score"] == "[-1.0]"

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            (["--column", "prd", "-o", "out.txt"], "There are 'index', 'pred', 'line', 'score'"),
            (["-o", "out.xlsx"], "End it in .txt"),
            (["--column", "pred", "--column", "line", "-o", "out.txt"], "takes one --column"),
        ],
    )
    def test_bad_usage(self, root, tmp_path, arguments, message):
        done = cli("export", root, *arguments, cwd=tmp_path)
        assert (done.returncode, message in done.stderr) == (2, True)
        assert not list(tmp_path.glob("out*"))

    def test_asks_which_and_refuses_a_failed_one(self, root, tmp_path):
        write_ranks(root, HALF_RIGHT, size=3, step=1)
        output = ["-o", tmp_path / "out.txt"]
        several = cli("export", root, *output)
        assert (several.returncode, str(root / "eval" / "1") in several.stderr) == (2, True)
        assert cli("export", root, "--step", "1", *output).returncode == 1
        assert cli("export", root, "--step", "0", *output).returncode == 0
