import dataclasses
import json
import re
import sys

import pytest

from aggregator import aggregate
from tests.support.jobs import evaluate
from tests.support.processes import REPOSITORY, run

pytestmark = pytest.mark.slow


def test_with_no_model_hub(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "no-models")}
    command = [sys.executable, "-m", "examples.demo_resume"]
    output = run(command, cwd=tmp_path, env={"PYTHONPATH": str(REPOSITORY), **offline}).stdout
    words = " ".join(output.split())
    assert "Using a tiny local model" in words
    assert "0 live, 3 gone" in words
    before, durable, after = (
        int(re.search(pattern, words)[1])
        for pattern in (r"(\d+) questions begun", r"(\d+) of 48 samples", r"answered (\d+)")
    )
    redone = json.loads(re.search(r"Redone.*?(\[.*?\])", words)[1])
    assert 0 < durable < 48
    assert re.search(r"Refused: The model, the prompt .* another 'pred'.* and is now", words)
    assert int(re.search(r"checked (\d+)", words)[1]) >= 2 * min(8, durable)
    assert (after, len(redone)) == (48 - durable, before - durable)

    resumed, alone = aggregate(tmp_path / "build/demo-resume")
    assert (resumed.workers, alone.workers) == (5, 1)
    assert resumed.metrics == alone.metrics
    assert resumed.to_pandas().equals(alone.to_pandas())
    assert alone.to_pandas()["pred"].nunique() > 24  # or a wrong order could go unseen
    assert output.endswith("all 48 outputs, in order.\n")


def test_a_difference_fails_the_demo(tmp_path):
    from examples.demo_resume import compare

    one, swapped = (
        evaluate(tmp_path / pred[0], {"pred": pred, "target": ["x", "y"]}, "exact_match")
        for pred in (["b", "c"], ["c", "b"])
    )
    compare(one, one)
    for other, message in [
        (swapped, "The outputs differ"),
        (dataclasses.replace(one, metrics={"exact_match": 0.5}), "The metrics differ"),
        (dataclasses.replace(one, state="waiting"), "is waiting"),
    ]:
        with pytest.raises(SystemExit, match=message):
            compare(other, one)
