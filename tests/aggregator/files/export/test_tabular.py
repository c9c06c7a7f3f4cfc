"""`aggregator export` to text, JSON Lines, CSV and Parquet."""

import csv
import json

import pandas as pd
import pytest

from tests.support.jobs import write_ranks
from tests.support.processes import cli
from tests.support.two_ranks import HALF_RIGHT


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


def test_only_another_order_needs_room_for_every_row(root, tmp_path, monkeypatch):
    monkeypatch.setattr("aggregator.spilling.memory._TRIFLE_BYTES", 0)
    monkeypatch.setattr("aggregator.results.predictions._ROW_GROUP_BYTES", 4000)
    values = [n / 8 for n in range(3000)]
    write_ranks(root, [[(range(3000), {"loss": values})]], size=3000)
    for name, read in (("out.parquet", pd.read_parquet), ("out.csv", pd.read_csv)):
        cli("export", root, "-o", tmp_path / name, "--memory", "100KiB")
        assert read(tmp_path / name).to_dict("list") == {"index": [*range(3000)], "loss": values}
    done = cli("export", root, "-o", tmp_path / "by.csv", "--order-by=loss", "--memory=100KiB")
    assert (done.returncode, "larger --memory" in done.stderr) == (2, True)
    assert not (tmp_path / "by.csv").exists()
