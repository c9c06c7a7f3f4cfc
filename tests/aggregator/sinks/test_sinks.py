import json
import math
import os
import queue
import shutil
import socket
import struct
import subprocess
import sys
from collections import defaultdict
from contextlib import contextmanager, suppress
from dataclasses import replace
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from aggregator import aggregate, sinks
from aggregator.settings import Settings
from aggregator.sinks.base import Delivery
from aggregator.sinks.keys import keyed_numbers
from aggregator.sinks.wandb import WeightsAndBiases
from aggregator.watch.watcher import Watcher
from examples import to_tensorboard
from tests.support.jobs import write_ranks
from tests.support.launches import Launch
from tests.support.processes import PROGRAMS, cli, cli_process, eventually, run, started, watching
from tests.support.wandb_server import wandb_server
from writer import InputError, SetupError, Writer
from writer.storage.folder import Folder

pytestmark = pytest.mark.slow

AWKWARD = {"accuracy@5": 0.5, "mean:loss/box": 2.0, "ece(bins=10)": 0.25, "auroc": None}


@pytest.fixture(autouse=True)
def _nothing_leaves_this_machine(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("MLFLOW_", "WANDB_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_MODEL_CATALOG_URI", "")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    monkeypatch.setattr(sinks, "GRACE_SECONDS", 120)
    monkeypatch.chdir(tmp_path)


def write(root, step, x, *, size=1, **options):
    write_ranks(root, [[([0], {"x": [float(x)]})]], size=size, step=step, **options)


def scored(root, step, metrics, name="eval"):
    write(root, step, 0, name=name)
    (result,) = (r for r in aggregate(root) if (r.name, r.step) == (name, step))
    return replace(result, metrics=metrics)


def taken_back(result):
    """A result as `watch` offers it once a rerun has cut it off."""
    return replace(result, state="superseded", withdrawn=True)


def send(top, results, **targets):
    """One life of `watch`. Returns what it said."""
    said = []
    with sinks.sending(targets, Folder.at(top), said.append) as offer:
        for result in results:
            offer(result)
    return said


def get(url, **query):
    with build_opener(ProxyHandler({})).open(f"{url}?{urlencode(query)}", timeout=30) as reply:
        return json.load(reply)


def get_when_up(url, **query):
    def attempt():
        with suppress(OSError):
            return get(url, **query)

    return eventually(attempt)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def received(path):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def curves(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {t: [(p.step, p.value) for p in events.Scalars(t)] for t in events.Tags()["scalars"]}


def test_the_example_delivers_its_last_result_before_the_job_ends(root, tmp_path):
    done = run([sys.executable, to_tensorboard.__file__, root, "tb"])
    expected = [(r.step, pytest.approx(r.metrics["rmse"])) for r in aggregate(root)]
    assert curves(tmp_path / "tb/evals/eval")["rmse"] == expected
    assert len(expected) == 3
    assert "warning" not in done.stderr


@pytest.mark.parametrize("fast_loader", ["true", "false"])
def test_tensorboard_shows_every_step_whatever_their_order(root, tmp_path, fast_loader):
    first = [scored(root / "a", step, {"accuracy@5": step}) for step in (30, 10, 40)]
    others = [scored(root / "a", 1, AWKWARD, "val/coco"), scored(root / "b", 30, {"accuracy@5": 7})]
    assert send(root, first + others, tensorboard="tb") == []
    added = replace(first[1], metrics={"accuracy@5": 10, "added": 1})
    late = scored(root / "a", 20, {"accuracy@5": 20})
    assert send(root, [first[0], added, first[2], *others, late], tensorboard="tb") == []
    cut_off = scored(root / "a", 50, {"accuracy@5": 50})
    assert send(root, [cut_off], tensorboard="tb") == []
    assert send(root, [taken_back(cut_off)], tensorboard="tb") == []
    files = sorted(tmp_path.glob("tb/*/*/*"))
    send(root, [added, late, *others], tensorboard="tb")
    assert sorted(tmp_path.glob("tb/*/*/*")) == files

    in_order = [(step, step) for step in (10, 20, 30, 40)]
    assert curves(tmp_path / "tb/a/eval") == {"accuracy@5": in_order, "added": [(10, 1)]}
    assert curves(tmp_path / "tb/b/eval") == {"accuracy@5": [(30, 7)]}
    assert curves(tmp_path / "tb/a/val%2Fcoco") == {k: [(1, v)] for k, v in AWKWARD.items() if v}

    port = free_port()
    flags = ["--logdir=tb", "--host=127.0.0.1", f"--port={port}", f"--load_fast={fast_loader}"]
    with started([PROGRAMS / "tensorboard", *flags]):
        url = f"http://127.0.0.1:{port}/data/plugin/scalars/scalars"

        def shown():
            return [(s, v) for _, s, v in get_when_up(url, run="a/eval", tag="accuracy@5")]

        eventually(lambda: shown() == in_order, 30)


def test_a_command_that_is_down_holds_nothing_up_and_a_restart_loses_nothing(root, tmp_path):
    log, hostile = tmp_path / "log", "$(touch hacked); `touch hacked`"
    flags = ["--tensorboard=tb", "--command=echo >> tries; test -e up && tee -a log"]
    write(root, 1, 1, meta=hostile, name=hostile)
    with watching(root, *flags) as watch:
        printed = [watch.next()]
        assert "--command failed, and will be tried again" in watch.stderr.readline()
        write(root, 2, 2)
        printed.append(watch.next())
        eventually(lambda: list(root.glob("eval/2/a/.sent.tensorboard.*.json")))
        eventually(lambda: len((tmp_path / "tries").read_text()) >= 3)
        watch.terminate()
        assert watch.wait() == 0
        (farewell,) = watch.stderr
        assert "--command has not received 2 of the results" in farewell

    with watching(root, *flags) as watch:
        assert "--command failed" in watch.stderr.readline()
        (tmp_path / "up").touch()
        assert any("--command has caught up" in line for line in watch.stderr)
    assert sorted(received(log), key=lambda result: result["step"]) == printed

    write(root, 2, 5, attempt="b")
    write(root, 3, 3, size=2)
    done = cli("watch", root, "--json", "--until-input-ends", *flags, stdin=subprocess.DEVNULL)
    assert done.stdout == ""  # no job has named a result to print, and tee's go to stderr
    assert list(map(json.loads, done.stderr.splitlines()[1:])) == received(log)[2:]
    news = [(r["step"], r["state"], r["metrics"]) for r in received(log)[2:]]
    assert news == [(2, "complete", {"mean:x": 5}), (3, "failed", {})]
    assert curves(tmp_path / "tb/evals/eval") == {"mean:x": [(2, 5)]}
    assert not (tmp_path / "hacked").exists()


def test_sigterm_waits_for_a_delivery_under_way(root, tmp_path):
    write(root, 1, 1)
    command = "touch begun; until test -e go; do sleep 0.1; done; cat >> log"
    with watching(root, "--command", command) as watch:
        eventually((tmp_path / "begun").exists)
        watch.terminate()
        (tmp_path / "go").touch()
        assert (watch.wait(), watch.stderr.read()) == (0, "")
    assert len(received(tmp_path / "log")) == len(list(root.rglob(".sent.*"))) == 1


def test_a_command_that_hangs_is_killed_at_the_end(root, tmp_path, monkeypatch):
    monkeypatch.setattr(sinks, "GRACE_SECONDS", 0.1)
    os.mkfifo("held")
    said, targets = [], {"command": "sleep 1000 > held", "tensorboard": "tb"}
    with sinks.sending(targets, Folder.at(root), said.append) as offer:
        offer(scored(root, 1, {"x": 1}))
        held = open("held")  # noqa: SIM115
        offer(scored(root, 2, {"x": 2}))
        eventually(lambda: len(list(root.rglob(".sent.tensorboard.*.json"))) == 2)
    with held:
        assert held.read() == ""  # it ends when `sleep` does
    assert "--command has not received 2" in said[0]
    assert curves(tmp_path / "tb/evals/eval") == {"x": [(1, 1), (2, 2)]}


def test_a_result_that_hangs_the_command_does_not_block_the_next(root, tmp_path, monkeypatch):
    monkeypatch.setattr("aggregator.sinks.queue.DELIVERY_SECONDS", 3)
    monkeypatch.setattr(sinks, "GRACE_SECONDS", 0)
    said = queue.Queue()
    command = "grep -v poison >> log || sleep 1000"
    with sinks.sending({"command": command}, Folder.at(root), said.put) as offer:
        offer(scored(root, 1, {"poison": 1}))
        offer(scored(root, 2, {"x": 2}))
        assert "did not finish in 3 s" in said.get(timeout=60)
        assert eventually(lambda: received(tmp_path / "log"))[0]["step"] == 2


@contextmanager
def mlflow_server(port):
    command = [os.environ["GATHERLESS_MLFLOW_PYTHON"], "-m", "mlflow", "server", "--workers=1"]
    flags = ["--host=127.0.0.1", f"--port={port}", "--backend-store-uri=sqlite:///mlflow.db"]
    env = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "PYTHONDONTWRITEBYTECODE": ""}
    with open("server.log", "w") as log, started(command + flags, env, stdout=log, stderr=log):
        get_when_up(f"http://127.0.0.1:{port}/api/2.0/mlflow/experiments/get", experiment_id=0)
        yield


def mlflow_curves(client, run_id):
    return {
        key: sorted((point.step, point.value) for point in client.get_metric_history(run_id, key))
        for key in client.get_run(run_id).data.metrics
    }


def test_mlflow_with_a_server_that_starts_late(root, monkeypatch):
    if not os.environ.get("GATHERLESS_MLFLOW_PYTHON"):
        pytest.skip("GATHERLESS_MLFLOW_PYTHON is not set: source .ci/mlflow-server.sh")
    from mlflow import MlflowClient

    uri = f"http://127.0.0.1:{(port := free_port())}"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "sweep")
    monkeypatch.setattr("aggregator.sinks.queue.LONGEST_PAUSE_SECONDS", 1)
    many = {f"f1/{number}": 1.0 for number in range(1001)}  # more than one request holds
    results = [
        *(scored(root / "a", step, {"x": step}) for step in (20, 10)),
        scored(root / "a", 5, AWKWARD, "test"),
        scored(root / "b", 20, {"x": 7}),
    ]
    said = queue.Queue()
    with sinks.sending({"mlflow": uri}, Folder.at(root), said.put) as offer:
        for result in results:
            offer(result)
        assert "--mlflow failed" in said.get(timeout=120)
        with mlflow_server(port):
            assert said.get(timeout=120) == "--mlflow has caught up."
            late = [scored(root / "a", 15, {"x": 15}), scored(root / "c", 1, many)]
            assert send(root, results + late, mlflow=uri) == []
            client = MlflowClient(uri)
            runs = client.search_runs([client.get_experiment_by_name("sweep").experiment_id])
            a, b, c = sorted(runs, key=lambda run: run.info.run_name)
            assert mlflow_curves(client, a.info.run_id) == {
                "eval/x": [(10, 10), (15, 15), (20, 20)],
                "test/accuracy_at_5": [(5, 0.5)],
                "test/mean:loss/box": [(5, 2)],
                "test/ece_bins_10": [(5, 0.25)],
            }
            assert mlflow_curves(client, b.info.run_id) == {"eval/x": [(20, 7)]}
            assert len(c.data.metrics) == 1001
            assert send(root, [taken_back(results[2])], mlflow=uri) == []
            assert math.isnan(client.get_run(a.info.run_id).data.metrics["test/accuracy_at_5"])

            job = client.create_run("0").info.run_id
            monkeypatch.setenv("MLFLOW_RUN_ID", job)
            assert send(root, [results[0], results[3]], mlflow=uri) == []
            assert mlflow_curves(client, job) == {"a/eval/x": [(20, 20)], "b/eval/x": [(20, 7)]}
            assert client.get_run(job).info.status == "RUNNING"


def wandb_records(file):
    """W&B ships no reader. The file is a LevelDB log, and these fit in its first block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at = file.read_bytes(), 7
    while at < len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        assert kind == 1
        yield Record.FromString(data[at + 7 : (at := at + 7 + length)])


def wandb_runs(folder):
    """By project, id and name, each metric's points along the axis that was defined for it."""
    runs = defaultdict(lambda: defaultdict(list))
    for file in folder.glob("wandb/offline-run-*/*.wandb"):
        records = list(wandb_records(file))
        run = next(record.run for record in records if record.HasField("run"))
        axes = {r.metric.name: r.metric.step_metric for r in records if r.metric.step_metric}
        for record in records:
            row = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}
            for key in row.keys() & axes:
                points = runs[run.project, run.run_id, run.display_name][key]
                points[:] = sorted([*points, (row[axes[key]], row[key])])
    return runs


def test_wandb_offline(root, tmp_path, monkeypatch):
    results = [
        *(scored(root / "a", step, {"x": step}) for step in (20, 10)),
        scored(root / "a", 5, AWKWARD, "test"),
        scored(root / "b", 20, {"x": 7}),
    ]
    assert send(root, results, wandb="p") == []
    assert send(root, [*results, scored(root / "a", 15, {"x": 15})], wandb="p") == []
    monkeypatch.setenv("WANDB_RUN_ID", "job")
    monkeypatch.setenv("WANDB_SERVICE", "the job's own, which must not be used")
    assert send(root / "b", results[3:], wandb="p") == []
    runs = wandb_runs(tmp_path)
    assert runs.pop(("p", "job", "")) == {"eval/x": [(20, 7)]}
    assert len(runs) == len({run_id for _, run_id, _ in runs}) == 2
    assert {name: points for (_, _, name), points in runs.items()} == {
        "a": {
            "eval/x": [(10, 10), (15, 15), (20, 20)],
            "test/accuracy_at_5": [(5, 0.5)],
            "test/mean_loss/box": [(5, 2)],
            "test/ece_bins_10": [(5, 0.25)],
        },
        "b": {"eval/x": [(20, 7)]},
    }


@pytest.fixture
def wandb_online(monkeypatch, tmp_path):
    with wandb_server() as server:
        for name, value in {**server.environment, "HOME": str(tmp_path)}.items():
            monkeypatch.setenv(name, value)
        yield server


def steps_by_run(server):
    return {run: [row["gatherless_step"] for row in rows] for run, rows in server.history.items()}


def test_wandb_gives_a_wiped_root_a_new_run(root, wandb_online):
    for step in (1, 2):
        assert send(root, [scored(root, step, {"x": 1})], wandb="p") == []
    wandb_online.deleted.update(wandb_online.history)
    shutil.rmtree(root)
    assert send(root, [scored(root, 1, {"x": 1})], wandb="p") == []
    assert list(steps_by_run(wandb_online).values()) == [[1, 2], [1]]


def test_wandb_keeps_a_run_until_it_is_deleted(root, wandb_online, monkeypatch):
    assert send(root, [scored(root, 2, {"x": 2})], wandb="p") == []
    (old,) = wandb_online.history

    wandb_online.deleted.add(old)
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_INIT_TIMEOUT", "10")  # the client retries a refusal for this long
        (said,) = send(root, [scored(root, 3, {"x": 3})], wandb="p")
    assert send(root, [scored(root, 4, {"x": 4})], wandb="p") == []
    (new,) = wandb_online.history.keys() - {old}
    assert steps_by_run(wandb_online) == {old: [2], new: [3, 4]}
    assert said == f"--wandb: run {old} was deleted, so new results of {root} go to run {new}."


def run_id(root):
    return WeightsAndBiases("p").run_id(Folder.at(root))


def test_a_copied_root_has_its_own_run_id(root, tmp_path):
    write(root, 0, 0)
    original = run_id(root)
    copy = shutil.copytree(root, tmp_path / "copy")
    assert run_id(copy) != original == run_id(root)


def test_a_root_that_cannot_be_written_has_a_steady_run_id(root, monkeypatch):
    def refuse(*_):
        raise PermissionError

    write(root, 0, 0)
    monkeypatch.setattr(Folder, "create", refuse)
    monkeypatch.setattr(Folder, "replace", refuse)
    sink, folder = WeightsAndBiases("p"), Folder.at(root)
    before = sink.run_id(folder)
    sink.renew_run_id(folder)
    assert sink.run_id(folder) != before == run_id(root)


def test_a_damaged_run_id_is_named_and_nothing_is_sent(root, tmp_path):
    result = scored(root, 0, {"x": 1})
    run_id(root)
    (file,) = root.glob(".sent.wandb.*.json")
    file.write_text("{")
    assert file.name in send(root, [result], wandb="p")[0]
    assert wandb_runs(tmp_path) == {}


@pytest.fixture(scope="module")
def any_result(tmp_path_factory):
    return scored(tmp_path_factory.mktemp("evals"), 0, {})


texts = st.text("a_./ @(é猫\n", min_size=1, max_size=5) | st.text(min_size=1)


@given(texts, st.sets(texts, max_size=8))
@example("n" * 300, {"m" * 300, "m" * 301, "a@5", "a_at_5", "a(5)", "a[5]", "../a", "a//."})
def test_keys_are_distinct_and_mlflow_accepts_them(any_result, label, names):
    from mlflow.utils.validation import _validate_metric

    metrics = dict.fromkeys(names, 1.0)
    result = replace(any_result, run=label, name=label, metrics=metrics)
    keys = keyed_numbers(Delivery(result, metrics, result.folder, True), "-.: ", attached=True)
    assert len(keys) == len(names)
    for key in keys:
        _validate_metric(key, 1.0, 0, 0)


@pytest.mark.parametrize("name", ["tensorboard", "mlflow", "wandb"])
def test_a_missing_library_names_its_extra(root, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=f"pip install '{name}"):
        send(root, [], **{name: "somewhere"})


def test_a_bad_target_is_refused_at_start_up(root, tmp_path):
    (tmp_path / "file").touch()
    done = cli_process("watch", root, "--tensorboard=file")
    assert (done.returncode, "is not a directory" in done.stderr) == (2, True)
    with pytest.raises(InputError, match="--command is empty"):
        send(root, [], command=" ")


def test_two_roots_of_one_name_keep_their_own_curves(root, tmp_path):
    for value, run_folder in enumerate([root / "a/evals", root / "b/evals"]):
        for step in range(2):
            assert (
                send(run_folder, [scored(run_folder, step, {"x": value})], tensorboard="tb") == []
            )
    found = [curves(folder)["x"] for folder in sorted(tmp_path.glob("tb/*/eval"))]
    assert sorted(found) == [[(0, 0), (1, 0)], [(0, 1), (1, 1)]]


def test_a_sink_is_told_of_a_withdrawn_result(root, tmp_path):
    def write_rank(rank, model):
        with Writer(root, size=2, rank=rank, world_size=2, attempt="a", meta=model) as writer:
            writer.log([rank], x=[model])

    write_rank(0, 1.0)
    write_rank(1, 2.0)
    with watching(root, "--tensorboard", "tb", "--command", "cat >> sent.jsonl"):
        eventually(lambda: len(list(root.rglob(".sent.*.json"))) == 2)
        with pytest.raises(SetupError):
            write_rank(0, 2.0)
        eventually(lambda: all("claimed" in f.read_text() for f in root.rglob(".sent.*.json")))
    lines = received(tmp_path / "sent.jsonl")
    assert [(one["state"], one["metrics"]) for one in lines] == [
        ("complete", {"mean:x": 1.5}),
        ("failed", {}),
    ]
    ((_, value),) = curves(tmp_path / "tb/evals/eval")["mean:x"]
    assert math.isnan(value)


def test_the_sinks_take_back_what_a_rerun_cuts_off(root, tmp_path):
    def has_sent(count):
        return len(received(tmp_path / "sent.jsonl")) >= count

    flags = ["--tensorboard", "tb", "--command", "cat >> sent.jsonl"]
    Launch().train(root, [25, 50, 75, 100])
    with watching(root, *flags):
        eventually(lambda: has_sent(4))
        rerun = Launch().train(root, [0])
        eventually(lambda: has_sent(5))
        with rerun.open(root, step=1) as writer:
            eventually(lambda: has_sent(8))
            writer.log(range(100), pred=[1, 0, 0, 0] * 25, target=[1] * 100)
        eventually(lambda: has_sent(9))
    with watching(root, *flags) as again:  # it owes nothing, and must take nothing back
        assert [again.next()["step"] for _ in range(2)] == [0, 1]
    lines = received(tmp_path / "sent.jsonl")[4:]
    assert [(one["step"], one["state"], one["metrics"]["accuracy"]) for one in lines] == [
        (0, "complete", 0),
        *((step, "superseded", None) for step in (1, 2, 3)),
        (1, "complete", 0.25),
    ]
    assert curves(tmp_path / "tb/evals/eval")["accuracy"] == [(0, 0), (1, 0.25)]


def test_a_result_that_is_cut_off_while_it_is_queued_does_not_stay(root, tmp_path):
    kept, cut_off = (scored(root, step, {"x": step}) for step in (1, 2))
    offered = [kept, cut_off, taken_back(cut_off)]  # long before the sink has started
    assert send(root, offered, tensorboard="tb") == []
    assert curves(tmp_path / "tb/evals/eval") == {"x": [(1, 1)]}


def test_a_sink_follows_a_rerun_through_clean_and_its_deletion(root, tmp_path):
    def shown():
        watcher = Watcher(Folder.at(root), Settings())
        assert send(root, watcher.scan(), tensorboard="tb") == []
        return [value for _, value in curves(tmp_path / "tb/evals/eval")["accuracy"]]

    Launch().train(root, [25, 50, 75, 100])
    first = set(root.glob("eval/*/*"))
    assert shown() == [0.25, 0.5, 0.75, 1]
    Launch().train(root, [0, 25])
    aggregate(root)
    assert "a sink still shows" in cli("clean", root, "--superseded", "--dry-run").stdout
    assert shown() == [0, 0.25]
    assert "Kept" not in cli("clean", root, "--superseded", "--dry-run").stdout
    for folder in set(root.glob("eval/*/*")) - first:
        shutil.rmtree(folder)
    assert shown() == [0.25, 0.5, 0.75, 1]
