import json

import numpy as np
import pytest

from tests.support.cards import cards_of, pixels_of, views_of


def opaque(view):
    return {one["title"]: pixels_of(one["src"])[..., 3] > 0 for one in view["panels"]}


def test_the_maps_agree_with_the_metric_on_what_is_ignored(root):
    target, pred = np.array([[[0, 0, 1], [1, 255, 255]]]), np.array([[[0, 1, 1], [255, 0, 1]]])
    columns = {"pred": pred, "target": target, "image": np.ones((1, 3, 4, 6))}
    result, (card,) = cards_of(
        root,
        columns,
        'class_names = ["road", "car"]',
        task="segmentation",
        metrics=["iou_per_class(ignore=255)"],
    )
    (view,) = card["views"]
    assert opaque(view)["difference"].tolist() == [[0, 1, 0], [1, 0, 0]]
    assert opaque(view)["target"].tolist() == (target[0] != 255).tolist()
    assert view["note"] == "2 of 4 pixels differ. 2 are ignored, and left clear."
    ious = {key.rpartition("/")[2]: value for key, value in result.metrics.items()}
    assert {one["name"]: float(one["value"]) for one in view["legend"]} == pytest.approx(ious, 0.01)
    road = "#{:02x}{:02x}{:02x}".format(*pixels_of(view["panels"][0]["src"])[0, 0])
    assert [one["name"] for one in view["legend"] if one["colour"] == road] == ["road"]
    assert (pixels_of(view["image"]).shape, card["fields"]) == ((4, 6, 4), [])


@pytest.mark.parametrize(
    ("shape", "at", "note"),
    [
        ((4, 8, 9), (2, 1, 1), "Slice [2, :, :] of [4, 8, 9]"),
        ((8, 9, 5), (1, 1, 3), "Slice [:, :, 3] of [8, 9, 5]"),
        ((1, 4, 8, 9), (0, 3, 1, 1), "Slice [3, :, :] of [4, 8, 9]"),
        ((1, 8, 9), (0, 1, 1), "1 of 72 pixels differ."),
        ((72,), (13,), "72 values are laid out in rows"),
    ],
)
def test_other_shapes_show_the_part_that_differs(root, shape, at, note):
    target, pred = np.zeros((2, 1, *shape), bool)
    pred[0][at] = True
    columns = {"pred": pred, "target": target, "image": pred.astype(np.float32)}
    (view,) = views_of(root, columns, task="segmentation")
    assert note in view["note"]
    assert np.argwhere(opaque(view)["difference"]).tolist() == [[1, 1]]
    if len(shape) > 1:
        assert np.argwhere(pixels_of(view["image"])[..., 0]).tolist() == [[1, 1]]


@pytest.mark.slow
def test_large_maps_stay_small_and_keep_one_wrong_pixel(root):
    rng = np.random.default_rng(0)
    target, pred = rng.integers(19, size=(2, 2, 1024, 2048), dtype=np.uint8)
    pred[1] = target[1]
    pred[1, 1001, 3] += 1
    image = rng.integers(256, size=(2, 512, 1024), dtype=np.uint8)
    noise, one = views_of(root, {"pred": pred, "target": target, "img": image}, task="segmentation")
    assert 20 * len(json.dumps(noise)) < 3.5e6
    assert np.argwhere(opaque(one)["difference"]).tolist() == [[250, 0]]


def test_a_map_that_cannot_be_drawn_is_text_with_the_reason(root):
    ragged = [[[0, 1], [1]]]
    _, (card,) = cards_of(root, {"pred": ragged, "target": ragged}, task="segmentation")
    assert card["views"][0]["kind"] == "undrawn"
    assert "rows of different lengths" in card["views"][0]["note"]
    assert [one["text"] for one in card["fields"]] == ["[[0, 1], [1]]"] * 2


def test_depth_maps_share_one_scale(root):
    target = np.ones((1, 8, 9))
    pred = target.copy()
    pred[0, 2, 3] = 5
    (view,) = views_of(root, {"pred": pred, "target": target})
    assert [pixels_of(one["src"])[2, 3, 0] for one in view["panels"][:2]] == [0, 255]
    assert np.argwhere(opaque(view)["difference"]).tolist() == [[2, 3]]
    assert view["note"] == "Black is 1 and white 5. Full red is an error of 4."


def test_a_mask_of_0_and_255_has_two_colours(root):
    columns = {"pred": np.array([[[0, 0]]]), "target": np.array([[[0, 255]]])}
    (view,) = views_of(root, columns, task="segmentation", metrics=["miou(classes=256)"])
    drawn = pixels_of(view["panels"][0]["src"])[0].astype(int)
    assert abs(drawn[0] - drawn[1]).max() > 100
    colours = {one["name"]: one["colour"] for one in view["legend"]}
    assert colours["class 255"] == "#{:02x}{:02x}{:02x}".format(*drawn[1])
