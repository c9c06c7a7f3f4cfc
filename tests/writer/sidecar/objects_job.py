"""A job whose metrics live in `__main__`. It saves what each evaluation's result held."""

import json
import os
import signal
import sys
import time
import warnings
from pathlib import Path

from msgspec.structs import replace

import aggregator
from tests.support.processes import eventually
from writer import InputError, ResultTimeout, Writer
from writer.format import paths
from writer.format.records import replace_record
from writer.format.result import read_published
from writer.sidecar import process as sidecar

ROOT = Path(sys.argv[1])
FLAGS = ["--json", "--by", "half"]
BALLAST = bytes(4 << 20)  # far more than a socket's buffer holds


def accuracy(frame):
    return 40 + len(frame) + BALLAST[0]


def process(frame):
    return os.getpid()


class Total:
    def __call__(self, frame):
        return {"pred": frame["pred"].sum()}


class Unloadable:
    def __call__(self, frame):
        return 1

    def __reduce__(self):
        return int, ("not a number",)


def logged(name, metrics, aggregate=FLAGS, root=ROOT, **options):
    with Writer(root, size=4, name=name, metrics=metrics, aggregate=aggregate, **options) as writer:
        if "resume" not in options or not writer.done:
            writer.log(range(4), pred=[0, 1, 1, 1], target=[0, 1, 0, 0], half=[0, 0, 1, 1])
    return writer


def metrics_of(*arguments, **options):
    return logged(*arguments, **options).result(120).metrics


def is_running(pid):
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    return True


def after_another_aggregator(name, **options):
    """The job's own aggregator is stopped until another has published."""
    (own,) = sidecar._sidecars.values()
    own._process.send_signal(signal.SIGSTOP)
    try:
        writer = logged(name, [accuracy, "mcc"], **options)
        (other,) = aggregator.aggregate(ROOT / name, ["accuracy"])
        try:
            early = writer.result(0).metrics
        except ResultTimeout as error:
            early = str(error)
    finally:
        own._process.send_signal(signal.SIGCONT)
    own = writer.result(120)
    notes = [one.notes.get("left_to_job") for one in (other, own)]
    return {"other": other.metrics, "early": early, "own": own.metrics, "notes": notes}


def overwritten():
    """Another aggregator read the result before the job's was there, and wrote after it."""
    writer = logged("overwritten", [accuracy])
    (result := writer.result(120)).to_pandas()
    theirs = {"metrics": {}, "recipes": {}, "left_to_job": ["accuracy"]}
    replace_record(result.folder, paths.METRICS, replace(read_published(result.folder), **theirs))
    return writer.result(120).metrics


def judged():
    """The scorer's first call has to come while the evaluation is still open."""
    calls = ROOT.parent / "calls"

    def judge(sample):
        with calls.open("a") as file:
            file.write(f"{sample['index']}\n")
        return sample["index"]

    metrics = [{"grade": aggregator.Scorer(judge)}, (Total(), {"group": "half", "pool": "vote"})]
    options = {"size": 400, "metrics": metrics, "aggregate": FLAGS, "buffer_bytes": 1}
    with Writer(ROOT, name="judged", **options) as writer:
        for at in range(400):
            writer.log([at], pred=[1], half=[at % 2])
            if not calls.exists():
                time.sleep(0.25)
        was_early = calls.exists()
    return writer.result(120).metrics, was_early, len(calls.read_text().split())


def typo():
    writer = Writer(ROOT, size=None, name="typo", metrics=["acuracy"], aggregate=FLAGS)
    try:
        with writer:
            eventually(lambda: writer.log([], x=[]))
    except InputError as error:
        return str(error)


def main():
    seen = {}
    two_parts = aggregator.Metric(
        "two_parts", lambda rows, _: {"x": rows.array("pred")}, lambda samples, _: samples.mean("x")
    )
    seen["forms"] = metrics_of("forms", [accuracy, {"total": Total(), "f1": "f1_macro"}, two_parts])
    seen["plain"] = metrics_of("forms", ["accuracy"], step=1)
    seen["first"] = after_another_aggregator("first")
    seen["first, resumable"] = after_another_aggregator("first-resumable", resume="a")
    seen["overwritten"] = overwritten()
    faulty = {"crash": lambda frame: os.abort(), "unloadable": Unloadable(), "good": "accuracy"}
    seen["faulty"] = logged("faulty", faulty).result(120).to_dict()
    seen["steady"] = [metrics_of("steady", [process], step=step)["process"] for step in range(5)]
    changing = [
        metrics_of("changing", {"m": lambda f, n=step: {"n": n, "pid": os.getpid()}}, step=step)
        for step in range(2)
    ]
    eventually(lambda: not is_running(changing[0]["m/pid"]))
    seen["changing"] = [one["m/n"] for one in changing]
    seen["aggregators"] = len(sidecar._sidecars)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        seen["corrected"] = [
            metrics_of("corrected", {"m": metric}, resume="a")["m"]
            for metric in (lambda frame: 1 / 0, accuracy)
        ]
    seen["judged"] = judged()
    seen["typo"] = typo()
    hanging = {"hang": lambda frame: time.sleep(600), "good": "accuracy"}
    impatient = {"root": ROOT.parent / "impatient", "resume": "a"}
    seen["hang"] = metrics_of("hang", hanging, ["--json", "--metric-timeout", "1"], **impatient)
    (ROOT.parent / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main()
