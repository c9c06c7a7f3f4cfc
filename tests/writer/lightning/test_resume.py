import math
import signal
from itertools import chain

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, Callback
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader, WeightedRandomSampler
from torchmetrics import SumMetric

from aggregator import aggregate
from tests.support.jobs import only_result
from tests.support.processes import eventually
from tests.writer.lightning import lightning_job as job
from tests.writer.lightning.lightning_job import LOGITS, SIZE, TARGET, Model, loader, make_trainer
from writer import InputError
from writer.lightning import WriterCallback

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
ACCURACY = (LOGITS.argmax(1) == TARGET).sum().item() / SIZE
IDS = [sample["id"] for sample in job.SAMPLES]


class Counting(Model):
    """Notes the ids that it sees, and joins them at the end as many modules do."""

    def __init__(self, step=job.scores):
        super().__init__(step)
        self.ids, self.targets = [], []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.ids += batch["id"]
        self.targets.append(batch["target"])
        return self.step(self, batch)

    def on_validation_epoch_end(self):
        torch.cat(self.targets)

    test_step = predict_step = validation_step
    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end


def evaluate(root, model, method="validate", batches=None, writing=None, **options):
    callback = WriterCallback(root, **{"resume": "key", **(writing or {})})
    extra = {"return_predictions": False} if method == "predict" else {}
    trainer = make_trainer(callback, enable_progress_bar=True)
    return getattr(trainer, method)(model, batches or loader(), **extra, **options)


def interrupt(root, method="validate", steps=3, **options):
    """Returns the ids that were logged."""
    logged = []

    def step(model, batch):
        if len(logged) == steps:
            raise ZeroDivisionError
        logged.append(batch["id"])
        return job.with_loss(model, batch) if method == "test" else job.scores(model, batch)

    with pytest.raises(ZeroDivisionError):
        evaluate(root, Model(step), method, **options)
    return [*chain(*logged)]


def new_in(ids, done):
    """The ids after the check, which must come first and do each of `done` twice, or 16 in all."""
    copies = 2 * math.ceil(8 / len(done)) if done else 0
    assert sorted(ids[: copies * len(done)]) == sorted(copies * done)
    return sorted(ids[copies * len(done) :])


def shards_in(root):
    return {file: file.read_bytes() for file in root.rglob("worker-*.parquet")}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["validate", "test", "predict"])
def test_a_rerun_checks_what_is_done_and_does_what_is_left(root, method):
    first, step = interrupt(root, method), job.with_loss if method == "test" else job.scores
    assert len(first) == 6
    for done in (first, IDS):
        evaluate(root, model := Counting(step), method, DataLoader(job.SAMPLES, 3))
        assert new_in(model.ids, done) == sorted({*IDS} - {*done})
    evaluate(root, model := Counting(step), method, writing={"recheck": False})
    assert model.ids == []
    assert "on_validation_epoch_end" not in vars(model)
    result = only_result(root)
    assert (result.metrics["accuracy"], result.coverage) == (ACCURACY, "verified")
    assert (result.samples, result.duplicates) == (SIZE, 0)
    np.testing.assert_array_equal(np.stack(result.to_pandas()["logits"]), LOGITS)
    if method == "test":
        loss = torch.nn.functional.cross_entropy(LOGITS, TARGET).item()
        assert result.metrics["mean:loss"] == pytest.approx(loss)


def scaled(model, batch):
    return {"logits": 2 * batch["logits"], "target": batch["target"]}


@pytest.mark.parametrize("is_complete", [False, True])
def test_other_preprocessing_or_another_order_is_refused(root, is_complete):
    evaluate(root, Model()) if is_complete else interrupt(root)
    before = shards_in(root)
    for step, samples in [(scaled, job.SAMPLES), (job.scores, job.SAMPLES[::-1])]:
        with pytest.raises(InputError, match='has changed since resume="key" was begun'):
            evaluate(root, Model(step), batches=loader(samples))
        assert shards_in(root) == before
    evaluate(root, Model(scaled), writing={"recheck": ["target"]})
    assert only_result(root).metrics["accuracy"] == ACCURACY


def test_reuse_finds_the_evaluation_of_the_same_weights(root, caplog):
    done, reusing = interrupt(root), {"resume": "new", "reuse": "key"}
    with pytest.raises(InputError, match='has changed since reuse="key" was begun'):
        evaluate(root, Model(scaled), writing=reusing)
    with pytest.raises(InputError, match='reuse="typo" names no evaluation'):
        evaluate(root, Model(), writing={**reusing, "reuse": "typo"})
    (other := Model()).weight.data += 1
    with pytest.raises(InputError, match=r'reuse="key" cannot serve .* with other weights'):
        evaluate(root, other, writing=reusing)
    evaluate(root, other)
    evaluate(root, model := Counting(), writing=reusing)
    assert new_in(model.ids, done) == sorted({*IDS} - {*done})
    assert 'resume="new": 6 of 13 samples are done, with those of reuse="key"' in caplog.text
    (result,) = (one for one in aggregate(root) if one.resume["resume"] == "new")
    assert (result.samples, result.metrics["accuracy"]) == (SIZE, ACCURACY)


def test_sigterm_ends_a_validation_with_all_that_it_logged(root):
    def step(model, batch):
        if len(model.targets) == 3:
            signal.raise_signal(signal.SIGTERM)
        return job.scores(model, batch)

    with pytest.raises(SIGTERMException):
        evaluate(root, Counting(step))
    assert only_result(root).progress["done"] == 6


@pytest.mark.parametrize("cause", ["sigterm", "commit_seconds"])
def test_what_was_logged_is_committed_though_the_loop_never_ends(root, cause):
    def step(model, batch):
        if cause == "sigterm" and len(model.targets) == 3:
            signal.raise_signal(signal.SIGTERM)
        if len(model.targets) in (3, 5):
            eventually(lambda: only_result(root).progress["done"] == len(model.ids) - 2)
        return job.scores(model, batch)

    writing = {"commit_seconds": 3600 if cause == "sigterm" else 0.01}
    evaluate(root, Counting(step), "predict", writing=writing)
    assert only_result(root).metrics["accuracy"] == ACCURACY
    assert signal.set_wakeup_fd(-1) == -1


class Swapping(Callback):
    """Evaluates with other weights, as an average of them does."""

    def __init__(self, weight):
        self.weight = torch.tensor([weight])

    def on_validation_epoch_start(self, trainer, pl_module):
        self.weight, pl_module.weight.data = pl_module.weight.data, self.weight

    on_validation_epoch_end = on_validation_epoch_start


def test_the_weights_are_those_that_a_callback_has_swapped_in(root):
    def steps_with(own, swapped):
        (model := Counting()).weight.data.fill_(own)
        callback = WriterCallback(root, resume="key", recheck=False)
        make_trainer(callback, Swapping(swapped)).validate(model, loader(), verbose=False)
        assert model.weight.item() == own
        return len(model.ids)

    assert [steps_with(1.0, 2.0), steps_with(1.0, 3.0), steps_with(4.0, 2.0)] == [SIZE, SIZE, 0]


@pytest.mark.parametrize("method", ["validate", "predict"])
def test_a_batch_sampler_of_ones_own_keeps_its_batches(root, method):
    batches = DataLoader(job.SAMPLES, batch_sampler=job.ByParity(range(SIZE), 1, False))
    done = interrupt(root, method, steps=1, batches=batches)
    evaluate(root, model := Counting(), method, batches)
    assert sorted([done, new_in(model.ids, done)]) == [IDS[::2], IDS[1::2]]
    assert len(model.targets[-1]) == SIZE - len(done)
    assert only_result(root).metrics["accuracy"] == ACCURACY


def test_what_the_module_logs_is_left_out(root):
    def logging(model, batch):
        model.total(len(batch["id"]))
        model.log_dict({"rows": model.total, "one": 1.0}, batch_size=1)
        return job.scores(model, batch)

    model = Model(logging)
    model.total = SumMetric()
    trainer = make_trainer(WriterCallback(root, resume="key"))
    with pytest.warns(UserWarning, match="self.log leaves out one, rows"):
        assert trainer.validate(model, loader(), verbose=False) == [{}]
    assert not trainer.callback_metrics
    trainer.callbacks.clear()
    assert trainer.validate(model, loader(), verbose=False) == [{"rows": SIZE, "one": 1}]


def test_predict_stores_unlabelled_output_and_returns_none_of_it(root):
    callback = WriterCallback(root, task="classification", metrics="accuracy", resume="key")
    with pytest.warns(UserWarning, match="predict returns None"):
        assert make_trainer(callback).predict(Model(job.bare_logits), loader()) is None
    result = only_result(root)
    assert (result.samples, result.metrics) == (SIZE, {})


@pytest.mark.slow
def test_other_weights_are_another_evaluation(root, tmp_path):
    saver = make_trainer(limit_train_batches=1, limit_val_batches=0)
    saver.fit(Model(), loader())
    saver.save_checkpoint(path := tmp_path / "last.ckpt")
    done = interrupt(root, ckpt_path=path)
    moved = tmp_path / "moved.ckpt"
    moved.write_bytes(path.read_bytes())
    checkpoint = torch.load(path)
    checkpoint["state_dict"]["weight"] += 1
    torch.save(checkpoint, path)
    for file, found, samples in [(path, [], SIZE), (moved, done, SIZE - 6)]:
        evaluate(root, model := Counting(), ckpt_path=file)
        assert len(new_in(model.ids, found)) == samples


def test_fit_ignores_it(root):
    for _ in range(2):
        trainer = make_trainer(WriterCallback(root, resume="key"), num_sanity_val_steps=0)
        trainer.fit(model := Counting(), loader(), loader())
        assert len(model.ids) == SIZE
    assert not list(root.glob("*/*/resume-*"))


def test_a_sampler_that_takes_part_and_a_loader_with_no_batch_size(root):
    batched = DataLoader(list(loader()), batch_size=None)
    whole_batches = Model(lambda model, batch: {"value": batch["target"].sum()[None]})
    evaluate(root, whole_batches, "test", batched)
    evaluate(root, Model(), batches=loader(sampler=[9, 2, 4]), writing={"sizes": {"val": 3}})
    found = [list(one.to_pandas()["index"]) for one in aggregate(root)]
    assert found == [list(range(7)), [2, 4, 9]]


@pytest.mark.parametrize(
    ("step", "batches", "options", "message"),
    [
        (job.with_ids, loader(job.Stream()), {}, "no positions"),
        (job.with_ids, loader(), {}, "an 'index' other than"),
        (job.scores, CombinedLoader([loader()], "min_size"), {}, "min_size"),
        (job.scores, loader(sampler=WeightedRandomSampler([1] * SIZE, SIZE)), {}, "Weighted"),
        (job.scores, DataLoader(job.SAMPLES, batch_sampler=[[0], [1]]), {}, "a list makes"),
        (job.scores, loader(), {"limit_val_batches": 2}, "limit_val_batches"),
    ],
)
def test_what_cannot_be_resumed_is_refused(root, step, batches, options, message):
    trainer = make_trainer(WriterCallback(root, resume="key"), **options)
    with pytest.raises(InputError, match=f"cannot take resume=.*{message}"):
        trainer.validate(Model(step), batches)


def test_bad_set_ups(root):
    with pytest.raises(InputError, match="resume=True does not say"):
        WriterCallback(root, resume=True)
    with pytest.raises(InputError, match="commit_seconds="):
        WriterCallback(root, resume="key", commit_seconds=-1)
    for options in ({"reuse": "old"}, {"resume": "old", "reuse": "old"}, {"recheck": []}):
        with pytest.raises(InputError, match=f"{[*options][-1]}="):
            WriterCallback(root, **options)
    trainer = make_trainer(WriterCallback(root, resume="key"), BasePredictionWriter())
    with pytest.raises(InputError, match="BasePredictionWriter would get only"):
        trainer.predict(Model(), loader())


def test_a_lone_loss_is_refused_only_if_the_weights_are_not_known(root, monkeypatch):
    def loss(model, batch):
        return job.with_loss(model, batch)["loss"]

    evaluate(root / "whole", Model(loss))
    assert only_result(root / "whole").samples == SIZE
    monkeypatch.setattr("writer.frameworks.key.is_whole", lambda _: False)
    with pytest.raises(InputError, match="could not notice that the model has changed"):
        evaluate(root / "sharded", Model(loss), writing={"model": False})
