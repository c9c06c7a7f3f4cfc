import pytest

from writer import InputError
from writer.sidecar.check import check_metrics, why_never_reported

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("metrics", "flags", "message"),
    [
        (["ece(binz=3)"], [], "no option 'binz'. Did you mean 'bins'"),
        (["mine:gap"], [], r"custom metric 'mine:gap'.*aggregate=\['--metrics', 'mine:gap'\]"),
        ([], ["--metrcs", "mae"], "No such option.*--metrcs"),
        ([], ["--metrics", "absent:gap"], "absent"),
        ([], ["--config", "absent.toml"], "absent.toml"),
    ],
)
def test_what_is_certain_to_fail_raises(metrics, flags, message):
    with pytest.raises(InputError, match=message):
        check_metrics(metrics, flags, wait=True)


@pytest.mark.parametrize(
    ("name", "flags"), [("acuracy", None), ("mine:gap", None), ("mine:gap", [])]
)
def test_what_another_aggregator_may_supply_only_warns(name, flags):
    with pytest.warns(UserWarning, match=name):
        check_metrics([name], flags, wait=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("flags", [["-m", "mine:gap"], ["--config=evals.toml"]])
def test_a_custom_metric_that_the_flags_supply_passes(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("print('imported')\ndef gap(frame):\n    return 1.0\n")
    (tmp_path / "evals.toml").write_text('[evaluations.val]\nmetrics = ["mine:gap"]')
    check_metrics(["accuracy", "mine:gap"], flags, wait=True)
    assert why_never_reported("gap", ["accuracy", "mine:gap"], flags) is None


def test_the_names_that_a_result_can_hold():
    metrics = ["accuracy@5", "age/mae"]
    for key in ("accuracy@5", "wiki_accuracy@5", "age/mae", "mean:loss"):
        assert why_never_reported(key, metrics, []) is None
    assert "Did you mean 'accuracy@5'" in why_never_reported("accuracy", metrics, [])
