import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, WeightedRandomSampler
from torchmetrics import SumMetric

from aggregator import aggregate
from tests.support.jobs import only_result
from tests.writer.lightning import lightning_job as job
from tests.writer.lightning.lightning_job import LOGITS, SIZE, TARGET, Model, loader, make_trainer
from writer import InputError
from writer.lightning import WriterCallback

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
ACCURACY = (LOGITS.argmax(1) == TARGET).sum().item() / SIZE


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


def interrupt(root, method="validate", **options):
    with pytest.raises(ZeroDivisionError):
        evaluate(root, Model(job.raises_midway), method, **options)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["validate", "test", "predict"])
def test_a_rerun_does_only_what_is_left(root, method):
    interrupt(root, method)
    for expected in ([f"s{at:02}" for at in range(6, SIZE)], []):
        model = Counting()
        evaluate(root, model, method, DataLoader(job.SAMPLES, 3))
        assert model.ids == expected
        assert "on_validation_epoch_end" not in vars(model)
    result = only_result(root)
    assert (result.metrics["accuracy"], result.coverage) == (ACCURACY, "verified")
    np.testing.assert_array_equal(np.stack(result.to_pandas()["logits"]), LOGITS)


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
    interrupt(root, ckpt_path=path)
    moved = tmp_path / "moved.ckpt"
    moved.write_bytes(path.read_bytes())
    checkpoint = torch.load(path)
    checkpoint["state_dict"]["weight"] += 1
    torch.save(checkpoint, path)
    for file, samples in [(path, SIZE), (moved, SIZE - 6)]:
        evaluate(root, model := Counting(), ckpt_path=file)
        assert len(model.ids) == samples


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
    trainer = make_trainer(WriterCallback(root, resume="key"), BasePredictionWriter())
    with pytest.raises(InputError, match="BasePredictionWriter would get only"):
        trainer.predict(Model(), loader())
