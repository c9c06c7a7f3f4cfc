"""Public predictions, logged by real processes, give scikit-learn's published values."""

from pathlib import Path

import pytest

from tests.support.processes import cli, json_lines, torchrun

REFERENCES = {
    "cifar10": {
        "accuracy": 0.9294,
        "f1_macro": 0.9294905407457268,
        "f1_weighted": 0.9294905407457269,
        "precision_macro": 0.92977859461491,
        "recall_macro": 0.9293999999999999,
        "mcc": 0.9215771104722705,
        "kappa": 0.9215555555555556,
        "log_loss": 0.2491712427452329,
        "accuracy@5": 0.9974,
        "auroc": 0.9964491333333333,
        "average_precision": 0.9776665199430067,
    },
    "imdb": {
        "accuracy": 0.89576,
        "f1_macro": 0.8957588785323187,
        "f1_binary": 0.8961007894107328,
        "precision_macro": 0.8957770317104718,
        "mcc": 0.7915370315272339,
        "kappa": 0.79152,
        "log_loss": 0.30055800884837175,
        "auroc": 0.9580490751999999,
        "average_precision": 0.9549013124767887,
    },
    "imagenet": {
        "accuracy": 0.72732,
        "f1_macro": 0.7204824836822592,
        "precision_macro": 0.7390397757873433,
        "recall_macro": 0.72732,
        "mcc": 0.7270727933033443,
        "kappa": 0.7270470470470471,
    },
}


@pytest.mark.slow
def test_three_ranks_give_the_reference_values(root, data):
    files = [data / name / "predictions.parquet" for name in REFERENCES]
    torchrun(3, Path(__file__).with_name("replay_job.py"), root, *files)
    for name, expected in REFERENCES.items():
        usual = cli("run", root / name, "--json")
        named = cli("run", root / name, "--json", "--metrics", ",".join(expected))
        for done in (usual, named):  # good data gets no warning, null or note
            (result,) = json_lines(done)
            assert "warning" not in done.stderr.lower()
            assert None not in result["metrics"].values()
            assert result["notes"] == {}
        assert {key: result["metrics"][key] for key in expected} == pytest.approx(
            expected, rel=1e-12
        )
        assert (result["world_size"], result["duplicates"]) == (3, -result["samples"] % 3)
