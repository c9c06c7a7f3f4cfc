import numpy as np
import pytest

from tests.support.jobs import only_result, write_ranks
from tests.support.processes import cli, json_lines

CONFIG = """\
metrics = ["pixel_accuracy"]  # é
options = { ignore = 9 }

[evaluations."val/street"]
metrics = ["iou_per_class"]
class_names = ["road", "car", "car"]

[evaluations."val/street".options]
ignore = 255
"""
STREET = {"pixel_accuracy": 2 / 3, "iou_per_class/road": 0.5, "iou_per_class/car": 0.5}
STREET["iou_per_class/car (2)"] = None


@pytest.fixture
def config(root, tmp_path):
    columns = {"target": np.array([[0, 0, 1, 255]]), "pred": np.array([[0, 1, 1, 0]])}
    write_ranks(root, [[([0], columns)]], size=1, name="val/street", task="segmentation")
    return tmp_path / "gatherless.toml"


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [
        ("utf-8", "\n"),
        ("utf-8-sig", "\r\n"),
        ("utf-8", "\r"),
    ],
)
def test_however_it_was_saved(root, config, encoding, newline):
    config.write_text(CONFIG, encoding, newline=newline)
    assert only_result(root, config=config).metrics == STREET


@pytest.mark.slow
def test_a_name_that_the_locale_cannot_print(root, config):
    config.write_text(CONFIG.replace("road", "café"), "utf-8")
    assert (
        "caf\\xe9" in cli("run", root, "--config", config, env={"PYTHONIOENCODING": "ascii"}).stdout
    )


def test_a_changed_config_is_scored_again(root, config):
    config.write_text(CONFIG)
    (line,) = json_lines(cli("run", root, "--json", "--config", config, "-m", "miou"))
    assert line["metrics"] == {**STREET, "miou": 0.5}
    config.write_text(CONFIG.replace('"car", "car"', '"bus"'))
    assert [key for key in only_result(root, config=config).metrics if "/" in key] == [
        "iou_per_class/road",
        "iou_per_class/bus",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("metrcs = []", "unknown key metrcs. Did you mean 'metrics'"),
        ("[evaluation.val]", "unknown key evaluation. Did you mean 'evaluations'"),
        ("[val]", r'write \[evaluations."val"\]'),
        ("[evaluations.val]\nclasses = []", "evaluations.val.classes. Did you mean 'class_names'"),
        ("metrics = ['mIoU']", "in metrics: Unknown metric 'mIoU'. Did you mean 'miou'"),
        ("metrics = [1]", "metrics must be a list of names"),
        ("options = { ignor = 1 }", "no option 'ignor'. Did you mean 'ignore'"),
        ("options = { ignore = 'void' }", "ignore must be an integer"),
        ("class_names = 3", "class_names must be a list of names"),
        ("ground_truth = 'absent.json'", "absent.json, which is no file"),
        ("metrics = [“miou”]", "line 1.*curly quotes"),
        ('ground_truth = "C:\\Users\\gt.json"', "write / for each backslash"),
        (b"# caf\xe9", "is not UTF-8"),
    ],
)
def test_a_mistake_is_named(root, config, text, message):
    config.write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(ValueError, match=message):
        only_result(root, config=config)


def test_the_command_line_reports_a_missing_file_and_an_unused_section(root, config):
    assert cli("run", root, "--config", config).returncode == 2
    config.write_text(CONFIG.replace("val/street", "val/stret"))
    assert (
        "matches no evaluation. Did you mean 'val/street'"
        in cli("run", root, "--config", config).stderr
    )


@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("stars", ""),
        ("mean:stars", ""),
        ("f1_per_class", ""),
        ("f1_per_class/1", ""),
        ("ece(bins=5)", ""),
        ("strs", "names 'strs', which no metric matches. Did you mean 'stars'?"),
        ("f1_per_class/7", "names 'f1_per_class/7', which no metric matches."),
    ],
)
def test_a_direction_for_no_metric_is_reported(root, tmp_path, name, warning):
    columns = {"stars": [1.0, 2.0], "probs": np.eye(2), "target": [0, 1]}
    write_ranks(root, [[([0, 1], columns)]], size=2)
    write_ranks(root, [[([0], {"loss": [1.0]})]], size=1, name="other")
    config = tmp_path / "gatherless.toml"
    config.write_text(
        f'higher_is_better = {{ "{name}" = true }}\n'
        'evaluations.eval.metrics = ["mean:stars", "f1_per_class", "ece(bins=5)"]'
    )
    done = cli("run", root, "--config", config)
    assert (done.returncode, warning in done.stderr) == (0, True)
    assert ("higher_is_better" in done.stderr) == bool(warning)


def test_a_run_without_the_config_keeps_what_was_computed_with_it(root, tmp_path):
    columns = {"target": np.array([[0, 2, 1, 2]]), "pred": np.array([[1, 2, 1, 1]])}
    write_ranks(root, [[([0], columns)]], size=1, task="segmentation", metrics="iou_per_class")
    (config := tmp_path / "config.toml").write_text(
        "options = { ignore = 0 }\nclass_names = ['void', 'road', 'car']"
    )
    expected = {"iou_per_class/road": 0.5, "iou_per_class/car": 0.5}
    assert only_result(root, config=config).metrics == expected
    assert only_result(root).metrics == expected
    assert only_result(root, "pixel_accuracy").metrics == {**expected, "pixel_accuracy": 2 / 3}
