import json

import pytest
import torch
from sklearn.metrics import accuracy_score

from aggregator import aggregate
from tests.support.jobs import only_result
from tests.support.processes import REPOSITORY, torchrun
from tests.writer.lightning.lightning_job import LOGITS, TARGET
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
    for rank in range(3):
        seen = json.loads((tmp_path / f"seen-{rank}.json").read_text())
        # Each has 5 of 13 samples left, which is one batch for each rank.
        assert seen["lightning"] == {"metrics": accuracies, "again": accuracies, "steps": 1}
        assert seen["transformers"]["steps"] == 1
        metrics = seen["transformers"]["metrics"]
        assert metrics["eval_loss"] == pytest.approx(2 * output.loss.item(), rel=1e-5)
        assert metrics["eval_accuracy"] == accuracy_score(batch["labels"], output.logits.argmax(1))
        assert seen["transformers"]["again"]["eval_loss"] == metrics["eval_loss"]
        assert seen["ddp"] == [["s11", "s08"], ["s03"], ["s05"]][rank]
        if frameworks_job.CAN_SHARD:
            assert seen["peers"] == ["s11", "s03", "s05", "s08"]
    if frameworks_job.CAN_SHARD:
        assert list(only_result(tmp_path / "peers").to_pandas()["index"]) == [3, 5, 8, 11]
    roots = [tmp_path / name for name in ("lightning", "transformers", "ddp")]
    results = [one for root in roots for one in aggregate(root)]
    assert [(one.samples, one.duplicates) for one in results] == [(7, 0), (13, 0), (13, 0), (4, 0)]
    assert list(results[-1].to_pandas()["index"]) == [3, 5, 8, 11]
