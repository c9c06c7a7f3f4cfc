import json
from collections import Counter

import numpy as np
import pytest

from aggregator.metrics.coco.instances import as_logged
from aggregator.settings import Settings
from tests.support.boxes import G, found
from tests.support.cards import car, cards_in, cards_of, pixels_of, views_of


def marks(view):
    return [(one["mark"], one["name"], one["score"]) for one in view["panels"][0]["shapes"]]


@pytest.mark.parametrize("box_format", ["xyxy", "xywh", "cxcywh"])
def test_each_box_format_lands_on_the_image(root, box_format):
    def boxes(*xywh):
        return as_logged(np.array(xywh, float), box_format)

    target = {
        "boxes": boxes([10, 10, 20, 10], [40, 10, 20, 10], [0, 25, 100, 25]),
        "labels": [0, 1, 0],
        "iscrowd": [0, 0, 1],
    }
    pred = {  # IoU 0.5 exactly, IoU 0.45, and inside the crowd
        "boxes": boxes([10, 10, 10, 10], [40, 10, 9, 10], [10, 30, 5, 5]),
        "labels": [0, 1, 0],
        "scores": [0.90001, 0.90002, 0.5],
    }
    columns = {"pred": [pred], "target": [target], "image": np.ones((1, 50, 100))}
    metrics = [f"coco_ap50(box_format={box_format})"]
    result, (card,) = cards_of(root, columns, 'class_names = ["cat", "dog"]', metrics=metrics)
    (view,) = card["views"]
    assert marks(view) == [
        ("missed", "dog", None),
        ("false", "dog", "0.90002"),
        ("matched", "cat", "0.90001"),
        ("matched", "cat", None),
        ("ignored", "cat", "0.5"),
        ("ignored", "cat (crowd)", None),
    ]
    assert [*result.metrics.values()] == [pytest.approx(0.5)]
    assert view["panels"][0]["shapes"][0]["points"] == [400, 200, 600, 200, 600, 400, 400, 400]
    assert (view["ratio"], bool(view["image"]), card["fields"]) == (2, True, [])


def test_empty_crowded_and_broken_images(root):
    one, none = ({"boxes": boxes, "labels": [0] * len(boxes)} for boxes in ([G], []))
    columns = {
        "pred": [found(*[G] * 130), found(), found(), found(G, scores=[np.nan])],
        "target": [none, one, none, one],
        "thumbnail": np.ones((4, 5, 5)),
    }
    _, cards = cards_of(root, columns)
    *drawn, broken = (card["views"][0] for card in cards)
    counts = [view["panels"][0]["counts"] for view in drawn]
    assert counts == [{"false": 100, "ignored": 30}, {"missed": 1}, {}]
    assert (drawn[1]["image"], cards[1]["fields"][0]["name"]) == (None, "thumbnail")
    assert "NaN" in broken["note"]
    assert "scores: [nan]" in cards[3]["fields"][0]["text"]


def test_masks_are_matched_apart_from_their_boxes(root):
    left, right = np.zeros((2, 1, 10, 10), bool)
    left[..., :4] = right[..., 6:] = True
    target = {"boxes": [G], "labels": [0], "masks": left}
    (view,) = views_of(root, {"pred": [found(G, masks=right)], "target": [target]})
    boxes, masks = view["panels"]
    assert (boxes["counts"], masks["counts"]) == ({"matched": 1}, {"missed": 1, "false": 1})
    drawn = {mark: pixels_of(url)[..., 3] > 0 for mark, url in masks["layers"].items()}
    assert (drawn["missed"] == left[0]).all()
    assert (drawn["false"].any(axis=0) == right[0, 0]).all()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "key"), [("bbox", "boxes"), ("segm", "masks")])
def test_real_detections_are_marked_as_pycocotools_marks_them(root, data, kind, key):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    file = data / "coco/instances_val2014_100.json"
    results = data / f"coco/instances_val2014_fake{kind}100_results.json"
    truth, listed = COCO(file), json.loads(results.read_text())
    ids = sorted(truth.imgs)
    fields = {key: "bbox" if kind == "bbox" else "segmentation"}
    fields |= {"labels": "category_id", "scores": "score"}
    pred = [
        {ours: [d[theirs] for d in listed if d["image_id"] == i] for ours, theirs in fields.items()}
        for i in ids
    ]
    config = f'ground_truth = "{file}"\noptions = {{ box_format = "xywh" }}'
    result, cards = cards_of(root, {"pred": pred}, config, ids, most=30)

    reference = COCOeval(truth, truth.loadRes(str(results)), kind)
    reference.params.iouThrs, reference.params.areaRng = np.array([0.5]), [[0, 1e10]]
    reference.params.imgIds = ids[:30]
    reference.evaluate()
    expected = {one: Counter() for one in ids[:30]}
    for one in filter(None, reference.evalImgs):
        name, hit = truth.cats[one["category_id"]]["name"], one["dtMatches"][0] > 0
        expected[one["image_id"]] += {
            ("matched", name): 2 * np.sum(hit & (one["dtIgnore"][0] == 0)),
            ("false", name): np.sum(~hit),
            ("missed", name): np.sum((one["gtMatches"][0] == 0) & (one["gtIgnore"] == 0)),
        }
    assert expected == {
        int(card["id"]): Counter(m[:2] for m in marks(card["views"][0]) if m[0] != "ignored")
        for card in cards
    }
    if kind == "bbox":
        assert "Name the config again" in cards_in(result, Settings(), 1)[0]["views"][0]["note"]


@pytest.mark.parametrize("from_file", [False, True])
def test_3d_boxes_from_above(root, tmp_path, from_file):
    truth = {"target": [car(10.0), car(0.0, 20.0), car(70.0)], "ego_translation": [0.0, 0.0, 0.0]}
    pred = [car(11.9, detection_score=0.9), car(2.1, 20.0, detection_score=0.8)]
    (file := tmp_path / "truth.json").write_text(json.dumps([{"sample_token": "a", **truth}]))
    columns = {"pred": [pred], **({} if from_file else {k: [v] for k, v in truth.items()})}
    config = f'ground_truth = "{file}"' * from_file
    (view,) = views_of(root, columns, config, ["a"], task="detection3d")
    (panel,) = view["panels"]
    assert panel["counts"] == {"missed": 1, "false": 1, "matched": 1, "ignored": 1}
    missed = np.reshape(panel["shapes"][0]["points"], (-1, 2))
    width, height = np.ptp(missed, axis=0)
    assert width / height == pytest.approx(2, 0.05)  # its length lies along x
    assert missed[-1, 0] == view["origin"][0]
    assert 0 < missed[-1, 1] < view["origin"][1] < 1000
