import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from tests.support.jobs import evaluate, failure_of, only_result, share_out, write_ranks
from tests.support.processes import cli, json_lines, watching
from writer import InputError, SetupError, WriteError, Writer
from writer.storage import object_store
from writer.storage.buckets import limits
from writer.storage.folder import Folder

RNG = np.random.default_rng(0)
COLUMNS = {"logits": RNG.normal(size=(101, 5)), "target": RNG.integers(5, size=101)}


@pytest.mark.parametrize(
    "url", ["s3://bucket/a", "gs://bucket/a/", "az://bucket//a", Path("s3://bucket/a")]
)
def test_urls_are_never_taken_for_local_folders(url):
    folder = Folder.at(url) / "eval"
    assert isinstance(folder.store, object_store.ObjectStore)
    assert folder.path == f"{str(url)[:2]}://bucket/a/eval"


def test_bad_urls_and_a_missing_extra(monkeypatch):
    for url, message in [("hdfs://x/y", "neither a directory nor"), ("s3://", "names no bucket")]:
        with pytest.raises(InputError, match=message):
            Folder.at(url)
    monkeypatch.delitem(sys.modules, object_store.__name__)
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(InputError, match=r"pip install .*'obstore"):
        Folder.at("s3://bucket")


@pytest.mark.slow
def test_on_a_real_server(server, root, tmp_path, monkeypatch):
    """One test, because the server takes seconds to start."""
    local = evaluate(root, COLUMNS)
    check_every_command("s3://evals/run [é] 1", local, tmp_path)
    check_errors("s3://evals/errors", monkeypatch)
    check_paged_listing("s3://evals/paged")
    check_large_file("s3://evals/large", monkeypatch)
    check_restart("s3://evals/restart", server, local)


def check_every_command(root, local, tmp_path):
    with watching("s3://evals") as daemon:
        ranks = share_out(COLUMNS, np.arange(101), 3, 16)
        writers = write_ranks(root, ranks, size=101, name="val/100%")
        line = daemon.next()
    assert (line["run"], line["name"], line["metrics"]) == ("run [é] 1", "val/100%", local.metrics)
    assert writers[0].result(60).to_pandas().equals(local.to_pandas())
    assert json_lines(cli("status", root, "--json"))[0]["state"] == "complete"
    assert "brier" in json_lines(cli("run", root, "--json", "-m", "brier"))[0]["metrics"]
    cli("export", root, "--column", "target", "-o", tmp_path / "out.txt")
    assert (tmp_path / "out.txt").read_text().split() == list(map(str, COLUMNS["target"]))


def check_errors(root, monkeypatch):
    (writer,) = write_ranks(root, [[([0], {"x": [1.0]})]], size=1)
    with pytest.raises(SetupError, match="already claimed"):
        Writer(root, size=1, attempt=writer.attempt)
    attempt = Folder.at(root) / "eval" / "0" / "a"
    attempt.create("resent", b"same")
    attempt.create("resent", b"same")
    attempt.delete(next(file for file in attempt.list().files if file.endswith(".parquet")))
    assert "is missing" in failure_of(root)
    refused = cli("run", root, env={"AWS_SECRET_ACCESS_KEY": "wrong"})
    assert (refused.returncode, "credentials" in refused.stderr) == (1, True)


def check_paged_listing(root):
    """A page holds 1,000 keys, and each rank leaves three."""
    write_ranks(root, [[([rank], {"x": [rank]})] for rank in range(350)], size=350)
    assert only_result(root).metrics == {"mean:x": 174.5}


def check_large_file(root, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(object_store, "_IN_MEMORY_BYTES", 5 << 20)  # the smallest part that S3 takes
        values = RNG.random((1500, 1000))
        np.testing.assert_array_equal(
            np.stack(evaluate(root, {"x": values}).to_pandas()["x"]), values
        )


def check_restart(root, server, local):
    (batches,) = share_out(COLUMNS, np.arange(101), 1, 16)
    restart = threading.Timer(1, server.start)
    with watching(root) as daemon:
        with Writer(root, size=101, buffer_bytes=1) as writer:
            for number, (index, columns) in enumerate(batches):
                if number == 3:
                    server.kill()
                    restart.start()
                writer.log(index, **columns)
        restart.join()
        assert daemon.next()["metrics"] == local.metrics

    server.kill()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "RETRY_SECONDS", 0.1)
        with pytest.raises(WriteError, match="endpoint"):
            Writer(root, size=1)
