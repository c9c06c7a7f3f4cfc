"""A `Mean` is exact and every step has one size on all ranks, however the samples divide.

The ranks run in turn in this process, which is faithful since none waits for another.
"""

import pickle
import random
from collections import Counter
from functools import partial

import pytest
import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from lightning import Fabric
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support.jobs import only_result
from tests.writer.lightning import lightning_job
from tests.writer.transformers.trainer_models import make_trainer
from writer import Mean, Writer, indexed
from writer.lightning import WriterCallback
from writer.transformers import attach_writer

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:'set_vital'")


def samples_of(size):
    return [{"id": at, "target": torch.tensor(1.0 + at**2).double()} for at in range(size)]


def sampled(samples, batch_size, place, kind=DataLoader, **options):
    sampler = DistributedSampler(samples, place["world_size"], place["rank"])
    return kind(samples, batch_size, sampler=sampler, **options)


def prepared(loader, place, **options):
    Accelerator(cpu=True)
    where = {"num_processes": place["world_size"], "process_index": place["rank"]}
    return prepare_data_loader(loader, **where, **options)


def log_all(writer, pairs):
    sizes = []
    for index, batch in pairs:
        writer.log(index, loss=Mean(batch["target"].mean()))
        sizes.append(len(index))
    return sizes


def in_own_loop(root, loader, place, **options):
    with Writer(root, size=len(loader.dataset), attempt="a", **place) as writer:
        sizes = log_all(writer, ours := indexed(loader, **options))
    assert len(ours) == len(sizes)
    return sizes


def plain(root, samples, batch_size, place, patch):
    return in_own_loop(root, sampled(samples, batch_size, place), place)


def fabric(root, samples, batch_size, place, patch):
    loader = Fabric(accelerator="cpu").setup_dataloaders(sampled(samples, batch_size, place))
    return in_own_loop(root, loader, place)


def accelerate(root, samples, batch_size, place, patch):
    return in_own_loop(root, prepared(DataLoader(samples, batch_size), place), place)


def accelerate_split(root, samples, batch_size, place, patch):
    loader = DataLoader(samples, batch_size * place["world_size"])
    return in_own_loop(root, prepared(loader, place, split_batches=True), place)


def lockstep(root, samples, batch_size, place, patch):
    patch.setattr("writer.resume.lockstep.job_token", lambda: "launch")
    patch.setattr("writer.resume.lockstep._loops", Counter())
    with Writer(root, size=len(samples), resume="key", recheck=False, **place) as writer:
        return log_all(writer, writer.remaining(DataLoader(samples, batch_size), lockstep=True))


def lightning(root, samples, batch_size, place, patch):
    def step(model, batch):
        sizes.append(len(batch["id"]))
        counts.add(*model.trainer.num_val_batches)
        return batch["target"].mean()

    def as_rank(root, **options):
        return Writer(root, **{**options, **place}, attempt="a")

    sizes, counts = [], set()
    patch.setattr("writer.frameworks.writers.FrameworkWriter", as_rank)
    trainer = lightning_job.make_trainer(WriterCallback(root))
    trainer.validate(lightning_job.Model(step), sampled(samples, batch_size, place), verbose=False)
    assert counts == {len(sizes)}
    return sizes


class MeanOfTargets(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def forward(self, target, return_loss=True):
        self.sizes.append(len(target))
        return {"loss": target.mean()}


def trainer(root, samples, batch_size, place, patch):
    arguments = {"per_device_eval_batch_size": batch_size, "prediction_loss_only": True}
    model, collate = MeanOfTargets(), torch.utils.data.default_collate
    one = make_trainer(root.parent, model, arguments=arguments, data_collator=collate)
    one.accelerator.prepare = partial(prepared, place=place)
    attach_writer(one, root, wait=False, aggregate=False, attempt="a", **place)
    one.evaluate(samples)
    return model.sizes


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def trainer_stream(root, samples, *others):
    return trainer(root, Stream(samples), *others)


def cases(count):
    """Sizes, world sizes and batch sizes."""
    pick = random.Random(0).randint
    yield from [(10, 3, 4), (7, 2, 2), (2, 5, 3), (12, 3, 2)]
    yield from ((pick(1, 40), pick(1, 5), pick(1, 6)) for _ in range(count))


@pytest.mark.parametrize(
    ("run_rank", "count"),
    [
        *((one, 20) for one in (plain, accelerate, accelerate_split)),
        *((one, 6) for one in (fabric, lockstep, lightning, trainer, trainer_stream)),
    ],
)
def test_a_mean_is_exact_and_steps_have_one_size(tmp_path, monkeypatch, run_rank, count):
    for number, case in enumerate(cases(count)):
        (size, ranks, batch_size), root = case, tmp_path / str(number)
        places = [{"rank": rank, "world_size": ranks} for rank in range(ranks)]
        sizes = [run_rank(root, samples_of(size), batch_size, one, monkeypatch) for one in places]
        assert sizes == sizes[:1] * ranks, case
        assert max(sizes[0]) <= batch_size, case
        assert sum(sizes[0]) == -(-size // ranks), case
        assert len(sizes[0]) <= -(-size // (ranks * batch_size)) + (size % ranks > 0), case
        result, mean = only_result(root), sum(1 + at**2 for at in range(size)) / size
        assert result.metrics == {"mean:loss": pytest.approx(mean, rel=1e-12)}, case
        assert "mean:loss" not in result.notes, case


@pytest.mark.parametrize(("keep_batches", "mean"), [(False, 1.9), (True, None)])
def test_batches_that_are_kept_give_no_mean(root, keep_batches, mean):
    samples = [{"target": 10.0 if at == 0 else 1.0} for at in range(10)]
    for rank in range(3):
        loader = DataLoader(samples, 4, sampler=DistributedSampler(samples, 3, rank, shuffle=False))
        once = indexed(loader, keep_batches=keep_batches)
        sizes = in_own_loop(root, once, {"rank": rank, "world_size": 3})
        assert sizes == ([4] if keep_batches else [3, 1])
    result = only_result(root)
    assert result.metrics == {"mean:loss": pytest.approx(mean)}
    assert ("without keep_batches" in result.notes.get("mean:loss", "")) == keep_batches


LAST = {"rank": 2, "world_size": 3}


def keys_in(loader):
    return [index.tolist() for index, _ in loader]


def test_the_epoch_pickling_and_a_saved_state_reach_the_new_batches():
    loader = indexed(sampled(samples_of(13), 3, LAST))
    first = keys_in(loader)
    loader.batch_sampler.sampler.set_epoch(1)
    keys = list(loader.sampler)
    assert first != keys_in(loader) == [keys[:3], keys[3:4], keys[4:]]
    assert keys_in(pickle.loads(pickle.dumps(loader))) == keys_in(loader)
    stopped, resumed = (sampled(samples_of(13), 3, LAST, StatefulDataLoader) for _ in range(2))
    next(iter(indexed(stopped)))
    resumed.load_state_dict(stopped.state_dict())
    assert keys_in(indexed(resumed)) == first[1:]


def test_a_batch_sampler_of_your_own_still_makes_the_other_batches():
    sampler = DistributedSampler(range(13), 3, 2, shuffle=False)
    loader = DataLoader(range(13), batch_sampler=lightning_job.ByParity(sampler, 4, False))
    assert keys_in(indexed(loader)) == [[2, 8], [5, 11], [1]]
    unbatched = DataLoader(torch.arange(13), None, sampler=BatchSampler(sampler, 5, False))
    assert keys_in(indexed(unbatched)) == [[2, 5, 8, 11], [1]]


def test_accelerate_pads_a_batch_sampler_that_has_no_batch_size():
    pytest.importorskip("accelerate", "1.4", reason="The oldest Accelerate refuses it.")
    whole = DataLoader(range(7), batch_sampler=[[0, 1, 2], [3], [4], [5, 6]])
    assert keys_in(indexed(prepared(whole, LAST))) == [[4], [0]]


def test_lightning_can_build_an_indexed_loader_again_to_predict(root):
    class Pairs(lightning_job.pl.LightningModule):
        def predict_step(self, pair):
            return pair[0]

    loader = indexed(sampled(samples_of(13), 3, LAST))
    found = lightning_job.make_trainer().predict(Pairs(), loader)
    assert [index.tolist() for index in found] == keys_in(loader)


def test_remaining_takes_fabric_s_loader(root):
    for batches in (1, None):
        loader = Fabric(accelerator="cpu").setup_dataloaders(sampled(samples_of(7), 2, LAST))
        with Writer(root, size=7, resume="key") as writer:
            for count, (index, batch) in enumerate(writer.remaining(loader), 1):
                writer.log(index, value=batch["target"])
                if count == batches:
                    break
    assert only_result(root).metrics == {"mean:value": 14}
