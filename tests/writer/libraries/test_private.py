"""Each test takes a private part away from a real library."""

import math
import sys
from types import ModuleType

import accelerate
import lightning
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.utils.data import DataLoader

from tests.support.jobs import only_result
from tests.support.processes import run
from tests.writer.lightning import lightning_job
from tests.writer.transformers.trainer_models import SIZE, collate, make, make_trainer
from writer import SetupError, Writer, indexed, top_k
from writer.lightning import WriterCallback
from writer.transformers import attach_writer

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

WITHOUT_THE_STORE = """
import sys
import torch.distributed as dist

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
del dist.distributed_c10d._get_default_store
from writer import SetupError, Writer
from writer.identity.attempt_id import job_token

with Writer(sys.argv[1], size=1, attempt="given") as writer:
    writer.log([0], x=[1.0])
try:
    job_token()
except SetupError as error:
    print(error)
"""


@pytest.mark.slow
def test_without_torch_s_store_only_an_attempt_s_id_is_refused(root):
    told = run([sys.executable, "-c", WITHOUT_THE_STORE, root]).stdout
    assert f"_get_default_store, which torch {torch.__version__} does not have" in told
    assert "pass attempt=" in told
    assert only_result(root).samples == 1


def test_a_module_without_dtensor_is_ignored(root, monkeypatch):
    name = f"{dist.__name__}.tensor"
    monkeypatch.setitem(sys.modules, name, ModuleType(name))
    with Writer(root, size=2) as writer:
        writer.log([0, 1], **top_k(torch.eye(2), 1), target=[0, 1])
    assert only_result(root).metrics["accuracy"] == 1


def test_a_loader_s_iterator_is_needed_only_with_persistent_workers():
    plain, persistent = DataLoader([5]), DataLoader([5], num_workers=1, persistent_workers=True)
    del plain._iterator, persistent._iterator
    assert [(int(index), int(x)) for index, x in indexed(plain)] == [(0, 5)]
    with pytest.raises(SetupError, match=r"persistent workers needs DataLoader._iterator"):
        indexed(persistent)


def test_a_prepared_loader_whose_inner_one_has_moved():
    loader = accelerate.data_loader.DataLoaderShard([5])
    vars(loader)["inner"] = vars(loader).pop("base_dataloader")
    type(loader).base_dataloader = property(lambda self: self.inner)
    try:
        with pytest.raises(SetupError, match=r"base_dataloader, which accelerate \d"):
            indexed(loader)
    finally:
        del type(loader).base_dataloader


def test_lightning_s_loop_names_what_it_lacks(root, monkeypatch, unwarned):
    trainer = lightning_job.make_trainer(WriterCallback(root))
    trainer.validate_loop.batch_progress.current = object()
    monkeypatch.setattr(lightning, "__version__", "3.0.0")
    with (
        pytest.warns(UserWarning, match="lightning>=2.2,<3, but this is 3.0.0"),
        pytest.raises(SetupError, match=r"current.ready, which lightning 3.0.0.*>=2.2,<3"),
    ):
        trainer.validate(lightning_job.Model(), lightning_job.loader(), verbose=False)
    trainer.test(lightning_job.Model(), lightning_job.loader(), verbose=False)
    assert only_result(root).samples == lightning_job.SIZE


def evaluate_causal(root, change=lambda trainer: None, **arguments):
    model, samples = make("causal")
    trainer = make_trainer(root.parent / "checkpoints", model, arguments=arguments)
    change(trainer)
    attach_writer(trainer, root, wait=False, aggregate=False)
    trainer.evaluate(samples)
    result, loss = only_result(root), model(**collate(samples)).loss.item()
    assert result.samples == SIZE
    assert result.metrics["mean:loss"] == pytest.approx(loss, rel=1e-5)
    assert math.log(result.metrics["perplexity"]) == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("skipped", [0, 1])
def test_a_causal_loss_is_right_however_the_trainer_counts_labels(root, skipped):
    def count(batches, device):
        return sum((batch["labels"][:, skipped:] != -100).sum() for batch in batches)

    evaluate_causal(root, lambda trainer: setattr(trainer, "_get_num_items_in_batch", count))


def test_the_legacy_prediction_loop_is_followed(root, monkeypatch):
    if hasattr(hf.Trainer, "prediction_loop"):
        evaluate_causal(root, use_legacy_prediction_loop=True)
        return

    def evaluate(trainer, samples):  # as Transformers 4 does with that flag
        trainer.prediction_loop(trainer.get_eval_dataloader(samples), description="Evaluation")

    monkeypatch.setattr(hf.Trainer, "prediction_loop", lambda *_, **__: None, raising=False)
    monkeypatch.setattr(hf.Trainer, "evaluate", evaluate)
    evaluate_causal(root)


def test_a_class_that_accelerate_has_moved(root, monkeypatch):
    monkeypatch.delattr(accelerate.data_loader, "IterableDatasetShard")
    with pytest.raises(SetupError, match=r"needs accelerate.data_loader.IterableDatasetShard"):
        evaluate_causal(root, lambda trainer: setattr(trainer.accelerator, "prepare", lambda x: x))
