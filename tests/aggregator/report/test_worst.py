"""Which samples are shown as the worst, and in what order."""

import dataclasses
import json

import numpy as np
import pytest

from aggregator import Metric
from aggregator.analysis.rescore import Rescorer
from aggregator.analysis.worst import extras_for, score_singly
from aggregator.metrics.tasks import PROFILES
from aggregator.planning.config import load_config
from aggregator.planning.requests import parse_requests
from aggregator.report.selection import worst_samples
from aggregator.settings import IN_THREADS, Settings
from tests.support import evaluations
from tests.support.boxes import G, found
from tests.support.jobs import count_rows, only_result

FAR = [50.0, 50.0, 60.0, 60.0]
RANDOM = np.random.default_rng(0)


def rescorer_of(root, columns, metrics=None, config=None, **options):
    evaluations.log(root, columns, count_rows(columns), world_size=2, **options)
    result = only_result(root, metrics, config=config)
    settings = Settings(metrics=parse_requests(metrics), config=load_config(config))
    return Rescorer(result, settings, IN_THREADS, extras_for(result.tasks))


def worst_of(*arguments, **options):
    return worst_samples(rescorer_of(*arguments, **options)).page()


def ids(shown):
    return [int(one["cards"][0]["id"]) for one in shown["entries"]]


@pytest.mark.parametrize(("column", "end"), [("reward", "lowest"), ("loss", "highest")])
def test_a_columns_name_says_which_end_is_worst(root, column, end):
    shown = worst_of(root, {"length": np.ones(30), column: np.arange(30.0)})
    ends = {"lowest": list(range(20)), "highest": list(range(29, 9, -1))}
    assert (shown["measure"], shown["end"], ids(shown)) == (f"mean:{column}", end, ends.pop(end))
    assert {shown["other"]["end"]: ids(shown["other"])} == ends


def test_a_users_metric_is_ranked_as_it_declares(root):
    def total(samples, context):
        return samples.total("x")

    metric = Metric("mean", lambda rows, _: {"x": rows.array("x")}, total, higher_is_better=True)
    assert ids(worst_of(root, {"x": np.array([2.0, 1.0, 3.0])}, [metric])) == [1, 0, 2]


def test_the_pages_hold_every_sample_once(root):
    columns = {"correct": np.arange(60) % 2 == 0, "weight": 1.0 * (np.arange(60) >= 4)}
    listing = worst_samples(rescorer_of(root, columns))
    pages = [listing.page(start) for start in (0, 20, 40, 60)]
    assert [one for page in pages for one in ids(page)] == [*range(5, 60, 2), *range(4, 60, 2)]
    assert (pages[0]["total"], ids(pages[0]["valueless"])) == (56, [0, 1, 2, 3])
    assert pages[0]["note"] == "The lowest by each sample's own mean:correct, among all 60."


def images():
    """Right, missed, empty with 30 false, empty, three missed, and right with 2 and 1 false."""
    pred = [[G], [FAR], [FAR] * 30, [], [], [G, FAR, FAR], [G, FAR]]
    target = [[G], [G], [], [], [G] * 3, [G], [G]]
    return {
        "pred": [found(*boxes) for boxes in pred],
        "target": [{"boxes": boxes, "labels": [0] * len(boxes)} for boxes in target],
    }


def test_a_missed_object_is_worse_than_boxes_on_an_empty_image(root):
    shown = worst_of(root, images())
    assert ids(shown) == [4, 1, 5, 6, 0]
    assert "other" not in shown
    assert ("most errors come first" in shown["note"], ids(shown["valueless"])) == (True, [2, 3])


def test_on_empty_images_one_confident_box_is_worse_than_many_faint_ones(root):
    pred = [found(G), found(*[FAR] * 9, scores=[0.01] * 9), found(), found(FAR)]
    target = [{"boxes": boxes, "labels": [0] * len(boxes)} for boxes in ([G], [], [], [])]
    assert ids(worst_of(root, {"pred": pred, "target": target})["valueless"]) == [3, 1, 2]


def test_too_many_images_are_drawn_from(root, monkeypatch):
    few = dataclasses.replace(PROFILES["detection"], max_singly=3)
    monkeypatch.setitem(PROFILES, "detection", few)
    assert "among a random 3 of 7." in worst_of(root, images())["note"]


ANSWERS = {
    "pred": ["after a long think it is 4", "5", "it is 3 or so", "4"],
    "target": ["4", "4", "it is 4 or so", "4"],
    "correct": np.array([False, True, True, False]),
}


@pytest.mark.parametrize(
    ("metric", "measure", "order"),
    [
        ("exact_match(extract=number)", "exact_match(extract=number)", [1, 2, 0, 3]),
        ("mean:correct", "mean:correct", [0, 3, 1, 2]),
        ("wer", "wer", [0, 1, 2, 3]),
        ("bleu", "rouge1", [1, 0, 2, 3]),
    ],
)
def test_the_leading_metric_ranks_and_the_tasks_measure_breaks_ties(root, metric, measure, order):
    shown = worst_of(root, ANSWERS, metric)
    assert (shown["measure"], ids(shown)) == (measure, order)


def test_another_metric_can_be_named(root):
    rescorer = rescorer_of(root, ANSWERS, "exact_match,mean:correct")
    assert [*score_singly(rescorer, rescorer.everything, "mean:correct").values] == [0, 1, 1, 0]
    with pytest.raises(ValueError, match="cannot be ranked by 'mean:corect'"):
        score_singly(rescorer, rescorer.everything, "mean:corect")


def test_images_are_ranked_with_a_ground_truth_file(root, tmp_path):
    columns = images()
    objects = [at for at, one in enumerate(columns.pop("target")) for _ in one["boxes"]]
    truth = {
        "images": [{"id": at} for at in range(7)],
        "annotations": [{"image_id": at, "category_id": 0, "bbox": G} for at in objects],
        "categories": [{"id": 0}],
    }
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    (config := tmp_path / "c.toml").write_text('ground_truth = "truth.json"')
    assert ids(worst_of(root, columns, config=config)) == [4, 1, 5, 6, 0]


def test_images_are_ranked_by_their_masks(root):
    left, right = np.zeros((2, 1, 4, 4), bool)
    left[..., :2], right[..., 2:] = True, True

    def masks(stack, **more):
        return {"masks": stack, "labels": np.zeros(len(stack), int), **more}

    pred = [masks(one, scores=np.ones(len(one))) for one in (left, right, left.repeat(5, 0))]
    shown = worst_of(root, {"pred": pred, "target": [masks(one) for one in (left, left, left[:0])]})
    assert (shown["measure"], ids(shown)) == ("coco_mask_ap", [1, 0])


def test_frames_are_ranked_by_the_classes_that_they_have(root):
    def box(x, name="car"):
        where = {"translation": [x, 0.0, 0.0], "size": [2.0, 4.0, 2.0], "yaw": 0.0}
        return {**where, "detection_name": name, "detection_score": 0.5}

    three = [box(0.0), box(10.0, "bus"), box(20.0, "truck")]
    pred = [[box(0.0)], three[:2], [], [box(0.0)] * 5, [box(20.0)]]
    target = [[box(0.0)], three, [], [], [box(0.0)]]
    shown = worst_of(root, {"pred": pred, "target": target}, task="detection3d")
    assert (ids(shown), ids(shown["valueless"])) == ([4, 1, 0], [3, 2])
    assert [one["cards"][0]["value"] for one in shown["entries"]] == pytest.approx([0, 2 / 3, 1])


@pytest.mark.parametrize(
    ("task", "pred", "target", "order"),
    [
        (
            None,
            [["B-X", "O"], ["B-X", "B-Y"], ["O", "O"], ["B-X", "O"]],
            [["O", "O"], ["O", "O"], ["O", "O"], ["B-X", "O"]],
            [1, 0, 3],
        ),
        ("segmentation", [[1], [1, 1, 1], [0]], [[0], [0, 0, 0], [0]], [1, 0, 2]),
        ("tokens", [[1], [1, 1, 1], [0]], [[0], [0, 0, 0], [0]], [1, 0, 2]),
        ("multilabel", [[1, 0], [1, 1], [0, 0]], [[0, 0], [0, 0], [0, 0]], [1, 0, 2]),
    ],
    ids=["tagging", "segmentation", "tokens", "multilabel"],
)
def test_of_equal_values_more_errors_come_first(root, task, pred, target, order):
    assert ids(worst_of(root, {"pred": pred, "target": target}, task=task)) == order


def test_of_queries_that_found_nothing_more_missed_come_first(root):
    judged = [{"x": 1}, {"x": 1, "y": 1}, {"a": 1}]
    columns = {"ids": [["a"]] * 3, "scores": [[1.0]] * 3, "relevance": judged}
    assert ids(worst_of(root, columns)) == [1, 0, 2]


@pytest.mark.parametrize(
    ("task", "pair", "options"),
    [
        ("segmentation", RANDOM.integers(4, size=(2, 12, 2, 2)), "ignore = 3"),
        ("segmentation", RANDOM.integers(4, size=(2, 12, 2, 2)), "background = false"),
        (None, RANDOM.choice(["O", "O", "B-X", "I-X", "B-Y"], (2, 12, 3)).tolist(), ""),
        (None, [evaluations.text(12)[side] for side in ("pred", "target")], ""),
    ],
)
def test_values_read_at_once_are_the_metrics_own(root, tmp_path, task, pair, options):
    (config := tmp_path / "c.toml").write_text(f"options = {{ {options} }}")
    rescorer = rescorer_of(root, {"pred": pair[0], "target": pair[1]}, config=config, task=task)
    scores = score_singly(rescorer, rescorer.everything)
    alone = [rescorer.score([scores.planned], np.array([at])).metrics for at in range(12)]
    np.testing.assert_allclose(scores.values, np.array([m[scores.measure] for m in alone], float))
