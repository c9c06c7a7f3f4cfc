import os
import pty
import threading
from contextlib import suppress
from importlib.metadata import version

import pandas as pd
import pytest

from tests.support.jobs import write_ranks
from tests.support.processes import PROGRAMS, cli, cli_process, eventually, json_lines, started
from tests.support.two_ranks import HALF_RIGHT
from writer import Writer
from writer.commit import rank_files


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


@pytest.mark.parametrize("cli", [cli, pytest.param(cli_process, marks=pytest.mark.slow)])
def test_version(cli):
    done = cli("--version")
    expected = f"gatherless {version('gatherless')} (format version 3)\n"
    assert (done.returncode, done.stdout, done.stderr) == (0, expected, "")


@pytest.mark.parametrize("cli", [cli, pytest.param(cli_process, marks=pytest.mark.slow)])
def test_exit_status(root, cli):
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


@pytest.mark.slow
def test_wait_outlasts_a_late_job_and_a_late_shard(root, tmp_path):
    write_ranks(tmp_path / "elsewhere", HALF_RIGHT, size=2)
    shard = next((tmp_path / "elsewhere").rglob("rank-00001.*.parquet"))
    hidden = shard.rename(tmp_path / shard.name)
    threading.Timer(1, (tmp_path / "elsewhere").rename, [root]).start()
    threading.Timer(2, hidden.rename, [root / "eval/0/a" / shard.name]).start()
    assert json_lines(cli("run", root, "--json", "--wait", "100"))[0]["metrics"]["accuracy"] == 0.5


def test_status_shows_unfinished_ranks(root, monkeypatch):
    monkeypatch.setattr(rank_files, "PROGRESS_SECONDS", 0.02)
    monkeypatch.setattr("socket.gethostname", lambda: "node-7")
    with Writer(root, size=9, rank=1, world_size=2, attempt="a") as writer:
        writer.log([1, 2, 3], x=[1, 2, 3])
        eventually(lambda: any('"rows": 3' in f.read_text() for f in root.rglob("*.progress.json")))
        text = cli("status", root).stdout
        (line,) = json_lines(cli("status", root, "--json"))
    assert "rank 0: not started" in text
    assert "rank 1 on node-7: running, 3 rows" in text
    assert [(rank["host"], rank["rows"]) for rank in line["ranks"]] == [(None, 0), ("node-7", 3)]


@pytest.mark.slow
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
    piped = cli_process("run", root).stdout
    assert "accuracy=0.5" in piped
    assert piped.isascii()
    assert "\x1b" not in piped
