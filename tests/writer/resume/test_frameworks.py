import json

import pytest
import torch
from sklearn.metrics import accuracy_score

from aggregator import aggregate
from tests.support.jobs import only_result
from tests.support.processes import REPOSITORY, torchrun
from tests.writer.lightning.lightning_job import LOGITS, SAMPLES, TARGET
from tests.writer.resume import frameworks_job
from tests.writer.transformers.trainer_models import collate, make


@pytest.mark.slow
def test_a_job_killed_on_two_ranks_is_finished_on_three(tmp_path):
    job = "-m", frameworks_job.__name__, tmp_path
    killed = torchrun(2, *job, "first", cwd=REPOSITORY, check=False)
    assert "SIGKILL" in killed.stderr, killed.stderr
    torchrun(3, *job, "second", cwd=REPOSITORY)

    model, samples = make("classification")
    batch = collate(samples)
    with torch.no_grad():
        output = model(**batch)
    accuracies = {
        f"val_{at}/accuracy": pytest.approx(accuracy_score(TARGET[:n], LOGITS[:n].argmax(1)))
        for at, n in enumerate([7, 13])
    }
    ranks = [json.loads((tmp_path / f"seen-{rank}.json").read_text()) for rank in range(3)]
    for seen in ranks:
        for name, other_loader in [("lightning", 2 * 7), ("transformers", 0)]:
            refusals, (sizes, sizes_again) = seen[name]["refusals"], seen[name]["sizes"]
            assert ['since resume="key" was begun' in one for one in refusals] == [True] * 4
            # What is done is done twice more, and under 8 samples 4 times. The 5 of 13 that are
            # left go one a rank, twice.
            assert (sum(sizes[:-2]), sizes[-2:]) == (2 * (other_loader + 8), [1, 1])
            assert sum(sizes_again) == 2 * (other_loader + 13)
        assert seen["lightning"]["metrics"] == [accuracies] * 2
        metrics, again = seen["transformers"]["metrics"]
        assert metrics["eval_loss"] == pytest.approx(2 * output.loss.item(), rel=1e-5)
        assert metrics["eval_accuracy"] == accuracy_score(batch["labels"], output.logits.argmax(1))
        assert again["eval_loss"] == metrics["eval_loss"]
        assert len(seen["ddp"]) == 2
        if frameworks_job.CAN_SHARD:
            assert seen["peers"] == ranks[0]["peers"]
            assert sorted(seen["peers"]) == ["s03", "s05", "s08", "s11"]
    assert sorted({one for seen in ranks for one in seen["ddp"]}) == ["s03", "s05", "s08", "s11"]
    ids, (*own, filler) = [one["id"] for one in SAMPLES], (seen["own batches"] for seen in ranks)
    assert (sorted(own), filler) == ([ids[::2], ids[1::2]], own[0][:1])
    if frameworks_job.CAN_SHARD:
        assert list(only_result(tmp_path / "peers").to_pandas()["index"]) == [3, 5, 8, 11]
    roots = [tmp_path / name for name in ("lightning", "transformers", "own", "ddp")]
    results = [one for root in roots for one in aggregate(root)]
    assert [(one.samples, one.duplicates) for one in results] == [(7, 0), *[(13, 0)] * 3, (4, 0)]
    assert list(results[-1].to_pandas()["index"]) == [3, 5, 8, 11]
