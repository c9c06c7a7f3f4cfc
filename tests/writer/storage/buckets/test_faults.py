"""What a store may do short of being down."""

import pickle
import threading

import numpy as np
import pytest

from aggregator import aggregate
from tests.support.jobs import evaluate, only_result
from writer import ResultTimeout, WriteError, Writer
from writer.storage import object_store
from writer.storage.buckets import clients, limits, requests
from writer.storage.folder import Folder

pytestmark = pytest.mark.slow

ROOT, COLUMNS = "s3://evals/run", {"x": np.arange(5.0)}


@pytest.fixture
def one_retry(monkeypatch):
    """Gives up by a count of failures, which a busy machine cannot change."""
    monkeypatch.setattr(limits.Silence, "is_too_long", lambda silence: silence._paused > 0)


def store(folder, name, data):
    with folder.replace(name) as stream:
        stream.write(data)


def test_a_transfer_may_outlast_every_limit_while_it_moves(faulty, monkeypatch):
    folder, data = Folder.at(ROOT), bytes(range(256)) * 4096
    store(folder, "down", data)
    monkeypatch.setattr(limits, "RETRY_SECONDS", 3)
    monkeypatch.setattr(clients, "STALL_SECONDS", 3)
    monkeypatch.setattr(requests, "PROBE_SECONDS", 0.1)
    clients.bucket_at("s3://evals").forget_credentials()
    faulty.seconds_a_body = 4
    upload = threading.Thread(target=store, args=(folder, "up", data))
    tries = []
    faulty.fault = lambda method, key: tries.append(method)
    upload.start()
    assert folder.read("down", len(data)) == data
    upload.join()
    assert faulty.objects["run/up"] == data
    assert (tries.count("GET"), tries.count("PUT")) == (1, 1)


@pytest.mark.parametrize("fault", [(400, "RequestTimeout"), (503, "SlowDown")])
def test_a_passing_error_is_retried(faulty, fault):
    faults = [fault] * 3
    faulty.fault = lambda method, key: faults and faults.pop()
    store(Folder.at(ROOT), "file", b"data")
    assert faulty.objects == {"run/file": b"data"}


@pytest.mark.parametrize("fault", [(503, "SlowDown"), (403, "AccessDenied")])
@pytest.mark.parametrize("file", [".parquet", ".marker.json"])
def test_a_file_out_of_reach_is_not_published_as_damage(faulty, one_retry, fault, file):
    with Writer(ROOT, size=5) as writer:
        writer.log(np.arange(5), **COLUMNS)

    faulty.fault = lambda method, key: key.endswith(file) and fault
    try:
        said = only_result(ROOT).error
    except OSError as error:
        said = str(error)
    faulty.fault = lambda method, key: None
    assert "Check the bucket" in said
    assert "Restore" not in said
    assert not [key for key in faulty.objects if key.endswith("metrics.json")]
    assert only_result(ROOT).metrics == {"mean:x": 2}


@pytest.mark.parametrize("file", ["predictions.parquet", "metrics.json"])
def test_predictions_out_of_reach_are_not_called_missing(faulty, one_retry, file):
    result = evaluate(ROOT, COLUMNS)
    faulty.fault = lambda method, key: key.endswith(file) and (503, "SlowDown")
    with pytest.raises(ResultTimeout, match="does not answer"):
        result.to_pandas()
    faulty.fault = lambda method, key: None
    assert list(result.array("x")) == list(COLUMNS["x"])


def test_a_lost_reply_is_not_taken_for_another_process(faulty):
    faulty.objects["run/claim"] = b"ours"
    faulty.fault = lambda method, key: method == "GET" and (403, "AccessDenied")
    with pytest.raises(limits.StoreUnavailable):
        Folder.at(ROOT).create("claim", b"ours")


def test_foreign_keys_hide_no_evaluation(faulty, monkeypatch):
    evaluate(ROOT, COLUMNS)
    faulty.objects.update(dict.fromkeys(["logs//a.txt", "/b.txt"], b""))
    with monkeypatch.context() as patch:
        patch.setattr(object_store, "has_boto3", lambda: False)
        with pytest.warns(UserWarning, match="s3://evals/logs is left out"):
            assert only_result("s3://evals").metrics == {"mean:x": 2}
    faulty.objects.update(dict.fromkeys(["run//c.txt", "run/eval/../d.txt"], b""))
    assert [result.metrics for result in aggregate("s3://evals")] == [{"mean:x": 2}]


def test_a_server_that_would_accept_a_second_claim_is_refused(faulty):
    faulty.honours_conditions = False
    with pytest.raises(WriteError, match="ignores If-None-Match"):
        Writer(ROOT, size=1)


def test_a_result_of_a_writer_that_only_warns_can_be_pickled(faulty):
    with Writer(ROOT, size=5, on_error="warn") as writer:
        writer.log(np.arange(5), **COLUMNS)
    aggregate(ROOT)
    assert list(pickle.loads(pickle.dumps(writer.result(60))).array("x")) == list(COLUMNS["x"])
