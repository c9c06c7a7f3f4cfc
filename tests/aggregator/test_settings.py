import pickle

from aggregator.api import run_once
from aggregator.metrics.registry import all_metrics
from aggregator.planning.config import load_config
from aggregator.planning.requests import parse_requests
from aggregator.settings import Settings
from tests.support.jobs import write_ranks
from writer.storage.folder import Folder


def test_settings_that_were_pickled_compute_the_same(root, tmp_path):
    (tmp_path / "sent.py").write_text("largest = lambda frame: frame['x'].max()")
    (config := tmp_path / "config.toml").write_text("metrics = ['sent.py:largest', 'mean:x']")
    names = [metric.name + "@2" * ("k" in metric.options) for metric in all_metrics()]
    settings = Settings(metrics=parse_requests(names), config=load_config(config))
    columns = {"x": [1.0, 3.0], "probs": [[0.9, 0.1], [0.7, 0.3]], "target": [0, 1]}
    found = []
    for name, one in {"here": settings, "sent": pickle.loads(pickle.dumps(settings))}.items():
        write_ranks(root / name, [[([0, 1], columns)]], size=2)
        found += [result.metrics for result in run_once(Folder.at(root / name), one)]
    assert found[0] == found[1]
    assert [found[1][key] for key in ("sent.py:largest", "mean:x", "accuracy")] == [3, 2, 0.5]
