"""What `-o` may and may not name."""

import numpy as np
import pytest

from aggregator import Scorer, aggregate
from tests.support.jobs import write_ranks
from tests.support.processes import cli
from writer.storage.folder import Folder

OWN = "one of an evaluation's own files"


def log(root):
    write_ranks(root, [[(np.arange(4), {"pred": np.arange(4.0)})]], size=4)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def refusal(*arguments):
    done = cli(*arguments)
    assert done.returncode == 2
    return done.stderr


@pytest.mark.parametrize("name", ["train.py", "t.md", "report"])
@pytest.mark.parametrize("command", ["report", "compare", "export"])
def test_a_name_of_another_type_is_refused_before_any_work(root, tmp_path, command, name):
    log(root)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    said = refusal(command, *[root] * (1 + (command == "compare")), "-o", tmp_path / name)
    assert ("End it in .txt" if command == "export" else "End it in .html or .htm.") in said
    assert contents(tmp_path) == before


def test_no_file_of_an_evaluation_is_overwritten_however_it_is_reached(root, tmp_path):
    log(root)
    log(other := tmp_path / "other")
    aggregate(other, metrics={"judge": Scorer(lambda sample: 1.0, version="1")})
    apart = tmp_path / "apart"
    assert cli("run", root, "--output", apart).returncode == 0
    (shard,) = root.glob("eval/0/a/*.parquet")
    (tmp_path / "folder").symlink_to(shard.parent)
    (tmp_path / "link.parquet").symlink_to(shard)
    (tmp_path / "link.html").symlink_to(shard)
    stored = [file for top in (root, other, apart) for file in contents(top)]
    assert {"metrics.json", "predictions.parquet", ".verdicts"} <= {
        part for file in stored for part in file.parts
    }
    before = contents(tmp_path)
    unwritten = shard.with_name("predictions.parquet")
    for output in (*stored, unwritten, tmp_path / "folder" / shard.name, tmp_path / "link.parquet"):
        assert OWN in refusal("export", root, "-o", output)
    assert OWN in refusal("report", root, "-o", tmp_path / "link.html")
    assert contents(tmp_path) == before


def test_the_ground_truth_is_not_overwritten(root, tmp_path):
    log(root)
    (truth := tmp_path / "truth.json").write_text("{}")
    (config := tmp_path / "c.toml").write_text('ground_truth = "truth.json"')
    assert "the config's ground_truth" in refusal("export", root, "--config", config, "-o", truth)


def test_an_earlier_output_is_written_again(root, tmp_path):
    log(root)
    for output in (tmp_path / "predictions.parquet", root / "eval/0/a/mine.csv"):
        assert cli("export", root, "-o", output).returncode == 0
        first = output.read_bytes()
        output.write_text("stale")
        assert cli("export", root, "-o", output).returncode == 0
        assert output.read_bytes() == first


@pytest.mark.slow
def test_a_shard_in_a_bucket_is_refused(server):
    log(root := "s3://evals/run")
    attempt = Folder.at(f"{root}/eval/0/a")
    (shard,) = (name for name in attempt.list().files if name.endswith(".parquet"))
    assert OWN in refusal("export", root, "-o", attempt.path_of(shard))
    for _ in range(2):
        assert cli("export", root, "-o", "s3://evals/predictions.parquet").returncode == 0
