"""Every later release must pass this on these very files. Never write them again."""

import shutil

import pyarrow.parquet as pq
import torch

from aggregator import aggregate
from tests.support.processes import REPOSITORY
from writer import Writer

ROWS = [
    {"logits": [2, 0.5], "target": 0, "text": "a\nb", "boxes": []},
    {"logits": [0.25, 1.0078125], "target": 1, "text": "кот", "boxes": [[1, 1]]},
    {"logits": [131072, 0], "target": 1, "text": None, "boxes": [[1, 1], [1, 1]]},
]


def test_format_version_1(root):
    """Step 0 was cleaned, step 1 has its result, and step 2 has only shards."""
    results = aggregate(shutil.copytree(REPOSITORY / "tests/stored/v1", root))
    assert [(one.name, one.step) for one in results] == [("val/clips", step) for step in range(3)]
    for result in results:
        assert (result.state, result.duplicates, result.meta) == (
            "complete",
            1,
            {"checkpoint": "c.pt"},
        )
        assert result.metrics == {"accuracy": 2 / 3, "mean:loss": 1, "sum:seen": 3}
    expected = [
        {"index": {"0": "clip", "1": n}, **row, "extra": {"page": n}} for n, row in enumerate(ROWS)
    ]
    for result in results[1:]:
        assert pq.read_table(result.predictions).to_pylist() == expected
        assert result.to_pandas()["index"][2] == ("clip", 2)
    assert aggregate(root, "f1_micro")[1].metrics["f1_micro"] == 2 / 3


def test_format_version_2(root):
    """Step 0 has its result, step 1 is sealed, step 2 is half done, and step 3 is of ranks."""
    shutil.copytree(REPOSITORY / "tests/stored/v2", root)
    assert [one.state for one in aggregate(root)] == ["complete", "complete", "waiting", "complete"]
    ids, key = ["a", "b", "кот", "d"], {"temperature": 0.7, "checkpoint": "c.pt"}
    with Writer(root, size=4, draws=2, step=2, resume=key) as writer:
        assert set(writer.done) == {"a", "b"}
        for (one,) in writer.remaining(ids):
            scores = [ids.index(one), ids.index(one) + 0.5]
            writer.log([one] * 2, draw=[0, 1], score=scores, text=[f"{one}0", f"{one}1"])
    *resumed, of_ranks = aggregate(root)
    for result in resumed:
        assert (result.metrics, result.workers) == ({"mean:score": 1.75}, 2)
        assert result.meta == {"note": "stored"}
        assert list(result.to_pandas()["text"]) == [f"{i}{n}" for i in sorted(ids) for n in "01"]
    assert of_ranks.metrics == {"mean:score": 0.75}


def test_format_version_3(root):
    """Step 0 has its result, step 1 reuses, step 2 is half done, and step 3 is of ranks."""
    shutil.copytree(REPOSITORY / "tests/stored/v3", root)
    assert [one.state for one in aggregate(root)] == ["complete", "complete", "waiting", "complete"]
    with Writer(root, size=12, step=2, resume={"temperature": 0.7, "checkpoint": "c.pt"}) as writer:
        assert len(writer.done) == 6
        for ids in writer.remaining(range(12), batch_size=3):
            targets = [str(n * n if n % 4 else -1) for n in ids]
            writer.log(ids, pred=[str(n * n) for n in ids], target=targets)
    results = aggregate(root, "exact_match")
    for result in results:
        assert (result.metrics["exact_match"], result.meta) == (0.75, {"note": "stored"})
        assert list(result.to_pandas()["pred"]) == [str(n * n) for n in range(12)]
    model = torch.nn.Linear(1, 1)
    model.load_state_dict({"weight": torch.tensor([[2.0]]), "bias": torch.tensor([1.0])})
    with Writer(root, size=1, step=4, model=model) as writer:
        writer.log([0], value=[1.0])
    assert aggregate(root)[4].weights == results[3].weights is not None


def test_a_lone_retry_of_format_version_2_still_has_no_number(root):
    (result,) = aggregate(shutil.copytree(REPOSITORY / "tests/stored/v2-lone-retry", root))
    assert (result.metrics, "Rank 1 retried this step alone" in result.error) == ({}, True)
