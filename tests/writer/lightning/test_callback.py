import json
import math
import pickle
import re
import sys
from collections import namedtuple
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import (
    BasePredictionWriter,
    EarlyStopping,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)
from lightning.pytorch.utilities import CombinedLoader
from sklearn.datasets import load_digits
from sklearn.metrics import accuracy_score, f1_score
from torch.utils.data import DataLoader, default_collate

from aggregator import aggregate
from examples.lightning_digits import HELD_OUT, Classifier
from tests.support.jobs import only_result
from tests.support.processes import REPOSITORY, cli, json_lines, run
from tests.support.versions import needs
from tests.writer.lightning import lightning_job as job
from tests.writer.lightning.lightning_job import LOGITS, SIZE, TARGET, Model, loader, make_trainer
from writer import InputError, SetupError, indexed
from writer.format.weights import digest_of_weights
from writer.identity.weights import Fingerprint
from writer.lightning import WriterCallback

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
ACCURACY = accuracy_score(TARGET, LOGITS.argmax(1))


def launch(top, strategy, devices, package="lightning.pytorch"):
    command = [sys.executable, "-m", "tests.writer.lightning.lightning_job", top, strategy, devices]
    return run(command, env={"LIGHTNING_PACKAGE": package}, cwd=REPOSITORY)


def by_name(root):
    return {result.name: result for result in aggregate(root)}


def brief(root):
    return {
        name: (result.metrics.get("accuracy"), result.samples, result.coverage)
        for name, result in by_name(root).items()
    }


def check_stages(top, ranks):
    results = by_name(top / "stages")
    assert {name: (one.samples, one.world_size) for name, one in results.items()} == dict.fromkeys(
        ["val", "test", "predict"], (SIZE, ranks)
    )
    assert results["val"].duplicates == -SIZE % ranks
    assert results["val"].metrics["accuracy"] == ACCURACY
    assert len(list((top / "stages/val/0").iterdir())) == 2, "each call is an attempt of its own"
    loss = torch.nn.functional.cross_entropy(LOGITS, TARGET).item()
    assert results["test"].metrics["mean:loss"] == pytest.approx(loss)
    assert results["predict"].metrics == {}
    for name, column in [("val", "logits"), ("predict", "pred")]:
        np.testing.assert_array_equal(np.stack(results[name].to_pandas()[column]), LOGITS)


def check_loaders_and_schedules(top, ranks):
    right, wrong = (1.0, 2, "verified"), (0.0, 2, "verified")
    assert brief(top / "list") == {"val_0": right, "val_1": wrong}
    assert brief(top / "dict") == {"val_right": right, "val_all_wrong": wrong}
    assert brief(top / "sanity") == {"val": (0.75, 4, "verified")}
    assert len(list((top / "sanity").glob("*/*/*"))) == 1
    often = [(one.step, one.meta["epoch"], one.samples) for one in aggregate(top / "often")]
    assert often == [(1, 0, SIZE), (2, 0, SIZE), (3, 1, SIZE), (4, 1, SIZE)]

    def first(count):
        return accuracy_score(TARGET[:count], LOGITS[:count].argmax(1)), count, "unverified"

    whole = (ACCURACY, SIZE, "verified")
    assert brief(top / "limited") == {
        "val": first(2 * ranks),
        "test": whole,
        "predict": first(4 * ranks),
    }
    assert by_name(top / "limited")["val"].meta["limit_val_batches"] == 1
    assert brief(top / "stream") == {"val": whole, "test_a": first(SIZE), "test_b": whole}


def check_monitors(top, seen):
    accuracies = [one.metrics["accuracy"] for one in aggregate(top / "monitors")]
    assert accuracies == [right / SIZE for right in job.RIGHT_BY_EPOCH[:4]]
    assert seen["best"] == "epoch=1-step=2.ckpt"
    assert seen["last"] == pytest.approx(accuracies[-1])


def check_no_commit(root):
    result = only_result(root)
    assert (result.state, result.metrics) == ("failed", {})
    assert "a bad batch" in result.error


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "package"), [(2, "pytorch_lightning"), (3, "lightning.pytorch")])
def test_ddp_matches_one_process(tmp_path, ranks, package):
    alone, together = tmp_path / "alone", tmp_path / "together"
    job.run_scenarios(alone)
    assert "sync_dist" not in launch(together, "ddp", ranks, package).stderr
    for top, world_size in [(alone, 1), (together, ranks)]:
        check_stages(top, world_size)
        check_loaders_and_schedules(top, world_size)
        check_no_commit(top / "raises")
        for rank in range(world_size):
            seen = json.loads((top / "seen" / f"{rank}.json").read_text())
            check_monitors(top, seen["monitors"])
            assert seen["monitors"]["results"] == {"val": {"accuracy": 6 / SIZE}}
            assert seen["timeout"][0] == "ResultTimeout"
            assert seen["dropped"][0] == "EvaluationFailed"
            assert "drop_last" in seen["dropped"][1]
    assert by_name(together / "stages")["val"].metrics == by_name(alone / "stages")["val"].metrics


@pytest.mark.slow
def test_ddp_spawn(tmp_path):
    done = launch(tmp_path, "ddp_spawn", 2)
    check_monitors(tmp_path, json.loads(done.stdout.splitlines()[-1]))
    check_no_commit(tmp_path / "raises")


@pytest.mark.slow
def test_the_example_keeps_its_best_checkpoint(root):
    done = run([sys.executable, REPOSITORY / "examples/lightning_digits.py", root])
    score, path = re.search(r"Best macro F1: (\S+), in (\S+)", done.stdout).groups()
    images, labels = load_digits(return_X_y=True)
    model = Classifier.load_from_checkpoint(path)
    pred = model.layers(torch.tensor(images[-HELD_OUT:] / 16).float()).argmax(1)
    expected = f1_score(labels[-HELD_OUT:], pred, average="macro")
    results = json_lines(cli("run", root, "--json"))
    assert max(one["metrics"]["f1_macro"] for one in results) == pytest.approx(expected)
    assert float(score) == pytest.approx(expected, abs=1e-4)
    assert {(one["samples"], one["duplicates"]) for one in results} == {(HELD_OUT, 1)}


def test_training_and_the_users_loaders_are_as_without_it(root):
    weights = []
    for callbacks in ([], [WriterCallback(root)]):
        torch.manual_seed(0)
        model, held_out = Model(), loader(num_workers=1, persistent_workers=True)
        trainer = make_trainer(*callbacks, max_epochs=2)
        trainer.fit(model, loader(), held_out)
        assert trainer.val_dataloaders is held_out
        weights.append(model.weight.item())
    assert weights[0] == weights[1]
    assert [one.metrics["accuracy"] for one in aggregate(root)] == [ACCURACY] * 2
    pickle.dumps(callbacks)


def test_a_run_resumed_within_a_validation_does_it_in_full(root, tmp_path):
    saver = OnExceptionCheckpoint(tmp_path)
    interrupted = make_trainer(saver, val_check_interval=3, enable_checkpointing=True)
    with pytest.raises(ZeroDivisionError):
        interrupted.fit(Model(job.raises_midway), loader(), loader())
    trainer = make_trainer(WriterCallback(root), val_check_interval=3)
    trainer.fit(Model(), loader(), loader(), ckpt_path=saver.ckpt_path)
    assert [(one.step, one.samples) for one in aggregate(root)] == [(3, SIZE), (6, SIZE)]


def test_a_scalar_is_the_mean_loss(root):
    model = Model(lambda model, batch: job.with_loss(model, batch)["loss"])
    make_trainer(WriterCallback(root)).validate(model, loader(), verbose=False)
    expected = torch.nn.functional.cross_entropy(LOGITS, TARGET).item()
    assert only_result(root).metrics == {"mean:loss": pytest.approx(expected)}


@pytest.mark.slow
def test_a_null_replaces_the_last_value(root):
    callback = WriterCallback(root, task="regression", metrics="r2", aggregate=True, wait=True)
    trainer = make_trainer(callback)
    model = Model(lambda model, batch: {"pred": batch["target"], "target": batch["target"]})
    assert trainer.validate(model, loader(), verbose=False) == [{"val/r2": 1.0}]
    trainer.validate(model, loader(job.SAMPLES[:1]), verbose=False)
    assert callback.results["val"].metrics == {"r2": None}
    assert math.isnan(trainer.callback_metrics["val/r2"])


def test_predict_stores_unlabelled_output_beside_lightnings_own_writer(root):
    class Indices(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, pl_module, predictions, batch_indices):
            self.seen = [at for batch in batch_indices[0] for at in batch]

    theirs = Indices("epoch")
    trainer = make_trainer(WriterCallback(root, task="classification", metrics="accuracy"), theirs)
    trainer.predict(Model(lambda model, batch: batch["id"]), loader())
    result = only_result(root)
    assert result.metrics == {}
    assert list(result.to_pandas()["pred"]) == [sample["id"] for sample in job.SAMPLES]
    assert theirs.seen == list(range(SIZE))


class AnyBatch(Model):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch

    on_after_batch_transfer = on_before_batch_transfer


def test_a_loader_that_the_user_indexed_keeps_its_pairs(root):
    model = AnyBatch(lambda model, pair: job.scores(model, pair[1]))
    make_trainer(WriterCallback(root)).validate(model, indexed(loader()), verbose=False)
    assert brief(root) == {"val": (ACCURACY, SIZE, "verified")}


def test_the_trainer_can_be_used_again_after_an_exception(root):
    trainer = make_trainer(WriterCallback(root))
    with pytest.raises(ZeroDivisionError):
        trainer.validate(Model(job.raises_midway), [loader(), loader()], verbose=False)
    assert [one.state for one in aggregate(root)] == ["failed", "failed"]
    trainer.validate(Model(), [loader(), loader()], verbose=False)
    assert [one.metrics["accuracy"] for one in aggregate(root)] == [ACCURACY] * 2


class OwnIter(DataLoader):
    def __iter__(self):
        return (dict(batch) for batch in super().__iter__())


class Fetching(Model):
    def validation_step(self, dataloader_iter):
        return job.scores(self, next(dataloader_iter)[0])


@pytest.mark.parametrize(
    ("model", "batches", "message"),
    [
        (Model(lambda *_: None), loader(), "validation_step returned nothing.*Return a dict"),
        (Model(job.bare_logits), loader(), "returned a Tensor"),
        (Model(lambda *_: {"accuracy": 0.5}), loader(), "Mean"),
        (Model(lambda _, b: {"pred": b["logits"], "target": b["target"]}), loader(), "task="),
        (Model(), loader(job.Stream()), "iterable dataset has no positions.*'index'"),
        (Model(), OwnIter(job.SAMPLES, 2), "OwnIter has its own __iter__"),
        (Fetching(), loader(), "dataloader_iter"),
        (
            AnyBatch(lambda model, both: job.scores(model, both[0])),
            CombinedLoader([loader(), loader()], "min_size"),
            "min_size mode",
        ),
    ],
)
def test_a_wrong_set_up_fails_before_any_training(root, model, batches, message):
    trainer = make_trainer(WriterCallback(root))
    with pytest.raises(InputError, match=message):
        trainer.fit(model, loader(), batches)
    assert trainer.global_step == 0
    assert not root.exists()


def test_bad_arguments(root):
    for options in (
        {"wait": 60},
        {"timeout": None},
        {"sizes": 13},
        {"sizes": {"valid": 13}},
        {"model": Model()},
    ):
        with pytest.raises(InputError, match=f"{next(iter(options))}="):
            WriterCallback(root, **options)
    with pytest.raises(InputError, match=r"'val_0'.*named \['val'\]"):
        make_trainer(WriterCallback(root, sizes={"val_0": 13})).validate(Model(), loader())
    with pytest.raises(SetupError, match="several"):
        make_trainer(WriterCallback(root), WriterCallback(root)).validate(Model(), loader())


def test_a_second_fit_supersedes_the_first_and_clean_keeps_both(root):
    make_trainer(WriterCallback(root), max_epochs=4, limit_train_batches=1).fit(
        Model(job.by_epoch), loader(), loader()
    )
    first = aggregate(root)
    make_trainer(WriterCallback(root), max_epochs=2, limit_train_batches=1).fit(
        Model(), loader(), loader()
    )
    second = aggregate(root)
    assert [(one.step, one.metrics["accuracy"]) for one in second] == [(1, ACCURACY), (2, ACCURACY)]
    assert cli("clean", root).returncode == 0
    for result, right in zip(first, job.RIGHT_BY_EPOCH[:4], strict=True):
        (kept,) = aggregate(result.path)
        assert kept.metrics["accuracy"] == right / SIZE
    assert [len(one.to_pandas()) for one in first + second] == [SIZE] * 6


@needs("lightning", "2.6", "WeightAveraging")
@pytest.mark.parametrize("order", [1, -1])
def test_the_weights_are_those_that_averaging_swapped_in(root, order):
    from lightning.pytorch.callbacks import WeightAveraging

    evaluated = {}

    def step(model, batch):
        evaluated[model.global_step] = digest_of_weights(Fingerprint(model).read().values())
        return job.scores(model, batch)

    callbacks = [WeightAveraging(), WriterCallback(root)][::order]
    make_trainer(*callbacks, num_sanity_val_steps=0).fit(Model(step), loader(), loader())
    assert {one.step: one.weights for one in aggregate(root)} == evaluated


def test_a_loaded_checkpoint_is_filed_under_its_own_step(root, tmp_path):
    early = make_trainer(limit_train_batches=2)
    early.fit(Model(), loader(), loader())
    early.save_checkpoint(tmp_path / "early.ckpt")
    trainer = make_trainer(WriterCallback(root), limit_train_batches=5)
    trainer.fit(Model(), loader(), loader())
    trainer.validate(Model(), loader(), ckpt_path=tmp_path / "early.ckpt", verbose=False)
    trainer.test(Model(), loader(), verbose=False)
    found = [(one.name, one.step) for one in aggregate(root)]
    assert found == [("test", 5), ("val", 2), ("val", 5)]


@pytest.mark.slow
def test_the_scalar_loss_may_be_monitored_and_name_a_checkpoint(root, tmp_path):
    best = ModelCheckpoint(
        tmp_path, "{val/loss:.3f}", monitor="val/loss", auto_insert_metric_name=False
    )
    callback = WriterCallback(root, aggregate=True, wait=True)
    trainer = make_trainer(EarlyStopping("val/loss"), best, callback, enable_checkpointing=True)
    trainer.fit(Model(job.with_loss), loader(), loader())
    loss = torch.nn.functional.cross_entropy(LOGITS, TARGET).item()
    assert best.best_model_path == str(tmp_path / f"{loss:.3f}.ckpt")

    def logs_in_step(model, batch):
        model.log("val/loss", 7.0, batch_size=1)
        return job.with_loss(model, batch)

    class LogsAtEnd(Model):
        def on_validation_epoch_end(self):
            self.log("val/loss", 7.0, prog_bar=True)

    models = [(Model(job.with_loss), loss), (Model(logs_in_step), 7), (LogsAtEnd(job.with_loss), 7)]
    for model, expected in models:
        (found,) = make_trainer(callback).validate(model, loader(), verbose=False)
        assert (found["val/loss"], found["val/mean:loss"]) == pytest.approx((expected, loss))


def test_a_filename_that_lightning_cannot_fill_is_refused_before_training(root, tmp_path):
    best = ModelCheckpoint(tmp_path, "{epoch:02d}-{val/mean:loss:.3f}")
    trainer = make_trainer(best, WriterCallback(root), enable_checkpointing=True)
    with pytest.raises(InputError, match=r"'mean:loss' in the filename.*'val/loss'"):
        trainer.fit(Model(), loader(), loader())
    assert trainer.global_step == 0


def by_target(samples):
    return default_collate(sorted(samples, key=lambda one: -one["target"]))


def test_a_collate_function_that_sorts(root):
    make_trainer(WriterCallback(root)).validate(
        Model(), loader(collate_fn=by_target), verbose=False
    )
    np.testing.assert_array_equal(np.stack(only_result(root).to_pandas()["logits"]), LOGITS)


def test_untraceable_rows_need_the_steps_own_ids(root):
    def collate(samples):
        batch = default_collate(sorted(samples, key=lambda one: one["id"], reverse=True))
        return {**batch, "rank": torch.arange(len(samples)).flip(0)}

    batches, trainer = loader(collate_fn=collate), make_trainer(WriterCallback(root))
    with pytest.raises(InputError, match=r"`collate` reorders.*cannot be traced"):
        trainer.validate(AnyBatch(), batches, verbose=False)
    trainer.validate(AnyBatch(job.with_ids), batches, verbose=False)
    assert brief(root)["val"][1:] == (SIZE, "verified")


@pytest.mark.parametrize(
    "kind",
    [
        make_dataclass("Output", ["logits", "target", "extra"]),
        namedtuple("Output", ["logits", "target", "extra"]),
        SimpleNamespace,
    ],
)
def test_a_step_may_return_named_fields(root, kind):
    model = Model(lambda model, batch: kind(**job.scores(model, batch), extra=None))
    make_trainer(WriterCallback(root)).validate(model, loader(), verbose=False)
    assert brief(root) == {"val": (ACCURACY, SIZE, "verified")}


def test_a_model_output_is_logged_without_its_layers(root):
    from transformers.modeling_outputs import SequenceClassifierOutput

    def step(model, batch):
        layers = (batch["logits"],) * 3
        return SequenceClassifierOutput(torch.tensor(2.0), batch["logits"], hidden_states=layers)

    with pytest.warns(UserWarning, match="has no target"):
        make_trainer(WriterCallback(root)).validate(Model(step), loader(), verbose=False)
    result = only_result(root)
    assert (result.metrics, set(result.to_pandas())) == ({"mean:loss": 2.0}, {"index", "logits"})


@pytest.mark.slow
def test_a_typo_in_metrics_is_raised_before_training(root):
    trainer = make_trainer(WriterCallback(root, metrics="acuracy", aggregate=True))
    with pytest.raises(InputError, match=r"Unknown metric 'acuracy'. Did you mean 'accuracy'"):
        trainer.fit(Model(), loader(), loader())
    assert trainer.global_step == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wait", "monitor", "message"),
    [
        (False, "val/f1_macro", "only with wait=True"),
        (False, "val/kept", "only with wait=True"),
        (True, "kept", "as in 'val/kept'"),
    ],
)
def test_a_monitor_that_will_get_nothing_is_warned_of(root, wait, monitor, message):
    metrics = ["f1_macro", {"kept": lambda frame: 1}]
    callback = WriterCallback(root, metrics=metrics, aggregate=True, wait=wait)
    trainer = make_trainer(callback, EarlyStopping(monitor), max_epochs=0)
    with pytest.warns(UserWarning, match=f"EarlyStopping monitors '{monitor}'.*{message}"):
        trainer.fit(Model(), loader(), loader())


@pytest.mark.slow
def test_a_lambda_survives_spawning_and_serves_a_resumed_run_with_nothing_left(root):
    found = []
    for scale in (1, 2):
        metrics = {"rows": lambda frame, scale=scale: scale * len(frame)}
        callback = WriterCallback(root, metrics=metrics, aggregate=True, wait=True, resume="a")
        trainer = make_trainer(pickle.loads(pickle.dumps(callback)))
        found += trainer.validate(Model(), loader(), verbose=False)
    assert found == [{"val/rows": SIZE}, {"val/rows": 2 * SIZE}]
