import json

import pyarrow.parquet as pq
import pytest

from tests.support.jobs import evaluate, failure_of, only_result, write_ranks
from tests.support.processes import torchrun
from tests.support.versions import needs
from tests.writer.capture import mesh_job

pytestmark = pytest.mark.slow


def test_every_placement_on_a_real_mesh(root, tmp_path):
    torchrun(4, mesh_job.__file__, root)
    batches = [(index, {"logits": x, "target": y}) for index, x, y in mesh_job.batches()]
    write_ranks(tmp_path / "alone", [batches], size=17, task="tokens")
    alone = only_result(tmp_path / "alone")
    for name in [*mesh_job.PLACEMENTS, "two-writers", "last-stage"]:
        result = only_result(root / name)
        assert (result.error, result.metrics, result.notes) == (None, alone.metrics, {}), name
        assert pq.read_table(result.predictions) == pq.read_table(alone.predictions), name
    assert only_result(root / "rows-and-classes").duplicates == 0
    assert [only_result(root / name).world_size for name in ("two-writers", "last-stage")] == [2, 1]
    assert "logged different ids" in failure_of(root / "misaligned")
    assert "Every rank that holds a slice" in failure_of(root / "slice-left-out")
    for rank in range(4):
        seen = json.loads((root / f"seen-{rank}.json").read_text())
        assert seen["accuracy"] == alone.metrics["accuracy"]
        assert ".redistribute(" in seen["partial"]
        assert "partial sum" in seen["partial-mean"]
        assert "sharded along one" in seen["two-axes"]
        assert "DTensors inside a list" in seen["in-a-list"]
        assert "top_k takes no DTensor" in seen["helper"]


@needs("torch", "2.5", "public DTensor")
def test_the_example(root, tmp_path):
    from examples import device_mesh

    torchrun(4, device_mesh.__file__, root)
    model, dataset = device_mesh.make_model_and_data()
    x, y = dataset.tensors
    alone = evaluate(tmp_path / "alone", {"logits": model(x), "target": y})
    assert only_result(root).metrics == pytest.approx(alone.metrics, rel=1e-9)
