import pyarrow.parquet as pq
import pytest

from examples import accelerate_loop
from tests.support.jobs import evaluate, only_result
from tests.support.processes import torchrun
from tests.writer.loader import accelerate_job

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_setting_matches_one_process(root, tmp_path, ranks):
    torchrun(ranks, accelerate_job.__file__, root)
    alone = {}
    for size in accelerate_job.SIZES:
        x, y = accelerate_job.make_data(size)
        alone[size] = evaluate(tmp_path / str(size), {"logits": x, "target": y})
    repeats = {}
    for setting, size, order in accelerate_job.CASES:
        run = root / f"{setting}-{size}-{order}"
        steady, dropout = only_result(run / "steady"), only_result(run / "dropout")
        assert (steady.error, steady.metrics) == (None, alone[size].metrics), run
        assert pq.read_table(steady.predictions) == pq.read_table(alone[size].predictions), run
        assert steady.world_size == ranks
        repeats[setting, size, order] = steady.duplicates
        if order == "after":
            mean = accelerate_job.make_data(size)[0].double().mean().item()
            assert only_result(run / "loss").metrics == {"mean:loss": pytest.approx(mean)}, run
        if steady.duplicates < size:  # with more, repeats that differ look like a wrong index
            assert (dropout.error, dropout.samples) == (None, size), run
            assert ("first copy" in str(dropout.notes)) == bool(steady.duplicates), run
    assert repeats["default", 37, "before"] == ranks * 6 - 1
    assert repeats["default", 5, "before"] == ranks * 6 - 5
    assert repeats["default", 37, "after"] == repeats["dispatch", 37, "after"] == -37 % ranks
    assert repeats["uneven", 37, "after"] == repeats["uneven-split", 37, "after"] == 0


def test_the_example(root, tmp_path):
    torchrun(3, accelerate_loop.__file__, root)
    model, dataset = accelerate_loop.make_model_and_data()
    x, y = dataset.tensors
    alone = evaluate(tmp_path / "alone", {"logits": model(x), "target": y})
    result = only_result(root)
    assert result.metrics == pytest.approx(alone.metrics, rel=1e-9)
    assert result.duplicates == 1
