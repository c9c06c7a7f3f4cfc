"""Boxes and instance masks against pycocotools, and the results file."""

import copy
import json

import numpy as np
import pytest
from pycocotools import mask as mask_api
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from aggregator.metrics.coco.matching import AREAS, MAX_DETECTIONS, Objects, match
from aggregator.metrics.coco.resampling import Matched, ResampledCurves
from tests.support.boxes import G, found
from tests.support.jobs import evaluate, only_result, write_ranks
from tests.support.metric_harness import check_metrics
from tests.support.processes import cli

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

FIGURES = "ap ap50 ap75 ap_small ap_medium ap_large ar1 ar10 ar100 ar_small ar_medium ar_large"
GROUPS = {"bbox": "coco", "segm": "coco_mask"}
HEIGHT, WIDTH = 150, 170


def reference(dataset, results, kind, names=None):
    truth = COCO()
    truth.dataset = copy.deepcopy(dataset)
    truth.createIndex()
    unused = "bbox" if kind == "segm" else "segmentation"
    found = truth.loadRes([{k: v for k, v in one.items() if k != unused} for one in results])
    run = COCOeval(truth, found, kind)
    run.evaluate()
    run.accumulate()
    run.summarize()
    values = dict(zip(FIGURES.split(), run.stats, strict=True))
    for at, label in enumerate(run.params.catIds if names else ()):
        values[f"ap_per_class/{names[label]}"] = run.eval["precision"][:, :, at, 0, -1].mean()
    return {f"{GROUPS[kind]}_{name}": None if v == -1 else v for name, v in values.items()}


def random_instance(box, **rest):
    x, y, width, height = box = [float(abs(one)) for one in box]
    rows, columns = np.ogrid[:HEIGHT, :WIDTH]
    inside = abs(columns - x - width / 2) * height + abs(rows - y - height / 2) * width
    runs = mask_api.encode(np.asfortranarray(inside < 0.7 * width * height, np.uint8))
    return {"bbox": box, "segmentation": {**runs, "counts": runs["counts"].decode()}, **rest}


def random_case(seed, images=24):
    """With crowds, tied scores, empty images, over 100 detections and a class with no object."""
    rng = np.random.default_rng(seed)
    objects, results = [], []
    for image in range(images):
        for _ in range(rng.integers(0, 6) if image else 0):
            box = np.r_[rng.integers(0, 40, 2), rng.choice([8, 32, 50, 96, 110], 2)]
            ids = {"image_id": image, "category_id": int(rng.choice([0, 1, 7]))}
            area, crowd = float(box[2] * box[3] * rng.choice([0.6, 1])), int(rng.random() < 0.15)
            objects.append(
                random_instance(box, id=len(objects) + 1, area=area, iscrowd=crowd, **ids)
            )
            for _ in range({1: 0, 2: 130}.get(image, rng.integers(0, 4))):
                near = box + rng.integers(-12, 13, 4) / 2
                results.append(random_instance(near, score=rng.integers(8) / 8, **ids))
        if image != 1:
            ids = {"image_id": image, "category_id": int(rng.choice([0, 9]))}
            results.append(random_instance(rng.integers(0, 120, 4), score=0.5, **ids))
    dataset = {
        "images": [{"id": one, "height": HEIGHT, "width": WIDTH} for one in range(images)],
        "annotations": objects,
        "categories": [{"id": one, "name": f"class {one}"} for one in (0, 1, 7, 9)],
    }
    return dataset, results


def as_logged(dataset, instances, box_format="xyxy", pixels=True):
    dicts = []
    for image in dataset["images"]:
        own = [one for one in instances if one["image_id"] == image["id"]]
        keys = {"labels": "category_id", "scores": "score", "area": "area", "iscrowd": "iscrowd"}
        logged = {
            key: np.array([one[name] for one in own])
            for key, name in keys.items()
            if name in instances[0]
        }
        if "bbox" in instances[0]:
            corner, size = np.hsplit(np.reshape([one["bbox"] for one in own], (-1, 4)), 2)
            forms = {"xyxy": (corner, corner + size), "cxcywh": (corner + size / 2, size)}
            logged["boxes"] = np.hstack(forms.get(box_format, (corner, size)))
        if "segmentation" in instances[0]:
            masks = [one["segmentation"] for one in own]
            logged["masks"] = mask_api.decode(masks).transpose(2, 0, 1) if own and pixels else masks
        dicts.append(logged)
    return dicts


def config_for(folder, dataset, encoding="utf-8"):
    text = dataset if isinstance(dataset, str) else json.dumps(dataset, indent=1)
    (folder / "truth.json").write_text(text, encoding=encoding)
    (folder / "config.toml").write_text('ground_truth = "truth.json"')
    return folder / "config.toml"


def truth(*boxes, **changes):
    return {"boxes": list(boxes), "labels": [0] * len(boxes)} | changes


def small_file(**changes):
    annotation = {"id": 1, "image_id": 4, "category_id": 0, "bbox": G, "area": 100, "iscrowd": 0}
    return {
        "images": [{"id": 4, "height": 20, "width": 20}, {"id": 6, "height": 20, "width": 20}],
        "annotations": [annotation | changes],
        "categories": [{"id": 0, "name": "café"}],
    }


def against(root, config, pred, ids=(4, 6), metrics=None):
    write_ranks(root, [[(list(ids), {"pred": pred})]], size=len(ids))
    return only_result(root, metrics, config=config)


EVERYTHING = ["coco", "coco_mask", "coco_ap_per_class", "coco_mask_ap_per_class"]


@pytest.mark.parametrize(
    ("seed", "name"), [(0, int), (1, lambda n: f"{n:03}.jpg"), (2, lambda n: (f"clip{n // 5}", n))]
)
@pytest.mark.sweep
def test_logged_targets(root, seed, name):
    dataset, results = random_case(seed)
    names = {label: label for label in (0, 1, 7, 9)}
    expected = reference(dataset, results, "bbox", names) | reference(
        dataset, results, "segm", names
    )
    assert 0.05 < expected["coco_mask_ap"] < 0.95
    pred, target = (as_logged(dataset, one) for one in (results, dataset["annotations"]))
    ids = [name(number) for number in range(len(pred))]
    check_metrics(root, {"pred": pred, "target": target}, expected, ids=ids, metrics=EVERYTHING)


@pytest.mark.parametrize("box_format", ["xywh", "cxcywh"])
@pytest.mark.sweep
def test_box_formats_and_default_areas(root, box_format):
    dataset, results = random_case(3)
    pred, target = (
        as_logged(dataset, one, box_format) for one in (results, dataset["annotations"])
    )
    for one in target:
        del one["area"], one["iscrowd"]
    expected = {}
    for kind, suffix in (("bbox", f"(box_format={box_format})"), ("segm", "")):
        for one in dataset["annotations"]:
            area = (
                np.prod(one["bbox"][2:]) if kind == "bbox" else mask_api.area(one["segmentation"])
            )
            one.update(area=area, iscrowd=0)
        expected |= {name + suffix: v for name, v in reference(dataset, results, kind).items()}
    check_metrics(root, {"pred": pred, "target": target}, expected)


@pytest.mark.slow
def test_a_file_by_image_id_and_its_export(root, tmp_path):
    dataset, results = random_case(4)
    names = {one["id"]: one["name"] for one in dataset["categories"]}
    expected = reference(dataset, results, "bbox", names) | reference(
        dataset, results, "segm", names
    )
    pred = [one | {"image_id": np.array([n])} for n, one in enumerate(as_logged(dataset, results))]
    config = config_for(tmp_path, dataset)
    check_metrics(root, {"pred": pred[::-1]}, expected, config=config, metrics=EVERYTHING)

    done = cli("export", root / "padded", "-o", tmp_path / "results.json")
    assert done.returncode == 0, done.stderr
    exported = json.loads((tmp_path / "results.json").read_text())
    assert sorted(exported, key=lambda one: one["image_id"]) == results


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "ap"), [("bbox", 0.5045806987249628), ("segm", 0.3195452758576433)]
)
def test_coco_val2014(root, tmp_path, data, kind, ap):
    dataset = json.loads((data / "coco/instances_val2014_100.json").read_text())
    results = json.loads((data / f"coco/instances_val2014_fake{kind}100_results.json").read_text())
    names, group = {one["id"]: one["name"] for one in dataset["categories"]}, GROUPS[kind]
    config = config_for(tmp_path, dataset)
    config.write_text(config.read_text() + '\noptions = { box_format = "xywh" }')
    result = check_metrics(
        root,
        {"pred": as_logged(dataset, results, "xywh", pixels=False)},
        reference(dataset, results, kind, names),
        ids=[image["id"] for image in dataset["images"]],
        config=config,
        metrics=[group, f"{group}_ap_per_class"],
    )
    assert result.metrics[f"{group}_ap"] == pytest.approx(ap, abs=1e-12)
    assert all(result.metrics[key] is None and "_per_class/" in key for key in result.notes)

    cli("export", root / "shuffled", "-o", tmp_path / "results.json")
    coco = COCO(tmp_path / "truth.json")
    run = COCOeval(coco, coco.loadRes(str(tmp_path / "results.json")), kind)
    run.evaluate()
    run.accumulate()
    run.summarize()
    ours = [result.metrics[f"{group}_{name}"] for name in FIGURES.split()]
    assert ours == pytest.approx(run.stats, abs=1e-12)


def test_ranks_with_different_numbers_of_calls(root):
    calls = [([one], {"pred": [found(G)], "target": [truth(G)]}) for one in range(3)]
    write_ranks(root, [calls[:2], calls[2:]], size=3)
    result = only_result(root)
    assert list(result.metrics) == [f"coco_{name}" for name in FIGURES.split()]
    assert (result.samples, result.metrics["coco_ap"]) == (3, pytest.approx(1))
    assert result.metrics["coco_ap_large"] is None
    assert "no large object" in result.notes["coco_ap_large"]


@pytest.mark.parametrize(
    ("pred", "target", "ap"),
    [
        ([found(G), found()], [truth(G), truth(G)], 51 / 101),
        ([found(G), found(boxes=None)], [truth(G), truth(G)], 51 / 101),
        ([found(), found()], [truth(G), truth(G)], 0),
        ([found(G), found(G)], [truth(), truth(G)], 0.5),
        ([found(G), found(G)], [truth(G), truth()], 1),
        ([found(G), found(G, scores=[np.inf])], [truth(G), truth()], 0.5),
        ([found(G, labels=[-1.0]), found()], [truth(G, labels=[-1]), truth()], 1),
        ([found(G), found(G)], [truth(), truth()], None),
        ([found(G), found(G)], [truth(G, iscrowd=[True]), truth()], None),
    ],
)
@pytest.mark.sweep
def test_empty_images_and_ties(root, pred, target, ap):
    check_metrics(root, {"pred": pred, "target": target}, {"coco_ap": ap})


def test_usual_metrics_follow_the_keys(root):
    masks = np.ones((1, 4, 4), bool)
    both = {"pred": [found(G, masks=masks)], "target": [truth(G, masks=masks)]}
    assert evaluate(root / "both", both).metrics["coco_mask_ap"] == pytest.approx(1)
    nothing = evaluate(root / "nothing", both | {"pred": [found(masks=[])]})
    assert nothing.metrics["coco_mask_ap"] == 0
    boxes = both | {"target": [truth(G)]}
    assert "coco_mask_ap" not in evaluate(root / "boxes", boxes).metrics
    assert "dicts of target" in only_result(root / "boxes", "coco_mask").notes["coco_mask_ap"]
    assert "ground_truth" in evaluate(root / "alone", {"pred": [found(G)]}).notes["coco_ap"]


@pytest.mark.parametrize(
    ("metric", "pred"),
    [
        ("coco_ap", found([0, 0, np.nan, 1])),
        ("coco_ap", found(G, scores=[np.nan])),
        ("coco_mask_ap", found(G, masks=np.full((1, 1, 4, 4), np.nan))),
    ],
)
def test_nan_is_null_and_names_the_id(root, metric, pred):
    masks = np.ones((1, 4, 4), bool)
    columns = {"pred": [found(G, masks=masks), pred], "target": [truth(G, masks=masks)] * 2}
    result = evaluate(root, columns, metric)
    assert result.metrics == {metric: None}
    assert "at id 1," in result.notes[metric]


@pytest.mark.parametrize(
    ("metric", "pred", "message"),
    [
        ("coco_ap", found([5, 5, 2, 9]), "negative under box_format=xyxy"),
        ("coco_ap", found([0, 0, np.inf, 9]), "infinite"),
        ("coco_ap", found(G, scores=[]), "0 numbers under 'scores'"),
        ("coco_ap", found([*G, 0.9]), "5 numbers under 'boxes'"),
        ("coco_ap", found(G, boxes=[[0, 0], [9, 9]]), "[N, 4]"),
        ("coco_ap", found(G, labels=[0.5]), "not an integer"),
        ("coco_ap", found(G, labels=["cat"]), "needs numbers under 'labels'"),
        ("coco_mask_ap", found(G, masks=np.ones((2, 4, 4), bool)), "2 masks"),
        ("coco_mask_ap", found(G, masks=np.ones((4, 4), bool)), "[N, H, W]"),
        ("coco_mask_ap", found(G, masks=np.ones((1, 5, 4), bool)), "[5, 4]"),
        ("coco_mask_ap", found(G, masks=[{"size": [4, 4], "counts": "! z"}]), "not valid COCO RLE"),
    ],
)
def test_impossible_values_fail_and_name_the_id(root, metric, pred, message):
    target = truth(G, masks=np.ones((1, 4, 4), bool))
    result = evaluate(root, {"pred": [{}, pred], "target": [target] * 2}, metric)
    assert (result.state, result.metrics) == ("failed", {})
    assert "id 1" in result.error
    assert message in result.error


def test_images_that_differ_from_the_file(root, tmp_path):
    config = config_for(tmp_path, small_file())
    result = against(root / "other", config, [found(G)] * 2, ids=(4, 5))
    assert (result.state, result.metrics) == ("failed", {})
    assert "missing: 6; unexpected: 5" in result.error
    twice = against(root / "twice", config, [found(image_id=n) for n in (4, 6, 6)], ids=range(3))
    assert "several indices: 6" in twice.error


def test_labels_that_the_file_lacks_get_a_note(root, tmp_path):
    result = against(root, config_for(tmp_path, small_file()), [found(G), found(G, labels=[3])])
    assert result.metrics["coco_ap"] == pytest.approx(1)
    assert "labels 3 were left out" in result.notes["coco_ap"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_converters_write_them(root, tmp_path, encoding):
    dataset = small_file(image_id=4.0, category_id="0", area=None, iscrowd=False, segmentation=[])
    dataset["categories"][0]["name"] = " café\0\n"
    config = config_for(tmp_path, json.dumps(dataset, ensure_ascii=False), encoding)
    result = against(root, config, [found(G), found()], metrics="coco_ap_small,coco_ap_per_class")
    assert result.metrics == pytest.approx({"coco_ap_small": 1, "coco_ap_per_class/café": 1})


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ('{"images": [],\n}', "line 2: this is not valid JSON"),
        (small_file(area="large"), "$.annotations[0].area"),
        ("[]", "not a COCO instances file"),
        ({"images": [], "categories": []}, "missing required field `annotations`"),
        (small_file(bbox=[0, 0, 1]), "$.annotations[0].bbox"),
        (small_file(bbox=[np.nan, 0, 1, 1]), "a finite coordinate - at `$.annotations[0].bbox[0]"),
        (small_file(bbox=None), "has no bbox"),
        (small_file(), "no usable segmentation"),
        (small_file(segmentation=[1, 2]), "no usable segmentation"),
        (small_file(segmentation={"size": [2, 2], "counts": [4]}), "its image's is (20, 20)"),
    ],
)
def test_a_malformed_file_is_named_and_tried_again(root, tmp_path, dataset, message):
    name = "coco_mask_ap" if "segmentation" in message or "image's" in message else "coco_ap"
    masks = np.pad(np.ones((1, 10, 10), bool), ((0, 0), (0, 10), (0, 10)))
    result = against(root, config_for(tmp_path, dataset), [found(G, masks=masks), {}], metrics=name)
    assert result.metrics == {name: None}
    assert "truth.json" in result.notes[name]
    assert message in result.notes[name]
    mended = config_for(tmp_path, small_file(segmentation=[[0, 0, 10, 0, 10, 10, 0, 10]]))
    assert only_result(root, name, config=mended).metrics[name] == pytest.approx(1)


def test_declaring_the_format_mends_a_failed_evaluation(root):
    box = [50, 50, 10, 10]
    assert evaluate(root, {"pred": [found(box)], "target": [truth(box)]}).state == "failed"
    mended = only_result(root, "coco_ap(box_format=xywh)")
    assert mended.metrics == {"coco_ap(box_format=xywh)": pytest.approx(1)}


def test_the_box_format_holds_for_metrics_asked_for_later(root):
    target = {"boxes": [[10, 10, 20, 20]], "labels": [1]}
    pred = {"boxes": [[10, 10, 22, 20]], "labels": [1], "scores": [0.9]}
    evaluate(root, {"pred": [pred], "target": [target]}, "coco_ap(box_format=xywh)")
    found = only_result(root, "coco_ap_per_class").metrics
    assert found["coco_ap_per_class/1"] == found["coco_ap(box_format=xywh)"] == pytest.approx(0.9)


@pytest.mark.parametrize("task", [None, "detection"])
@pytest.mark.parametrize("nothing", [{}, {"image_id": 0}])
@pytest.mark.parametrize("side", ["pred", "target"])
@pytest.mark.sweep
def test_an_image_with_no_keys_counts_alike_alone_or_in_company(root, side, nothing, task):
    target = {"boxes": [[0, 0, 10, 10]], "labels": [1]}
    columns = {"pred": [{**target, "scores": [0.9]}] * 2, "target": [target] * 2}
    columns[side][0] = nothing
    expected = pytest.approx(51 / 101 if side == "pred" else 0.5)
    for world_size, batch_size in [(1, 2), (1, 1), (2, 1)]:
        layout = {"world_size": world_size, "batch_size": batch_size, "buffer_bytes": 1}
        result = evaluate(root / f"{world_size}-{batch_size}", columns, task=task, **layout)
        assert result.metrics["coco_ap"] == expected, layout


def test_one_inverted_box_is_scored_with_a_note(root, tmp_path):
    pred = [found(G, [9.0, 0.0, 2.0, 5.0], scores=[0.9, 0.01]), found(G)]
    result = check_metrics(root, {"pred": pred, "target": [truth(G)] * 2}, {"coco_ap": 1})
    assert "id 0: column 'pred' has the box [9.0, 0.0, 2.0, 5.0]" in result.notes["coco_ap"]
    done = cli("export", root / "alone", "-o", tmp_path / "results.json")
    assert "1 of 3 boxes" in done.stdout + done.stderr
    assert json.loads((tmp_path / "results.json").read_text())[1]["bbox"] == [9, 0, -7, 5]


@pytest.mark.parametrize("area", [{}, {"area": np.array([100.0, -35.0])}])
def test_one_inverted_target_box_is_scored_with_a_note(root, area):
    target = [{**truth(G, [9.0, 0.0, 2.0, 5.0]), **area}, truth(G)]
    result = evaluate(root, {"pred": [found(G)] * 2, "target": target}, ["coco_ap"])
    assert result.metrics["coco_ap"] == pytest.approx(1)
    assert "id 0: column 'target' has the box [9.0, 0.0, 2.0, 5.0]" in result.notes["coco_ap"]


@pytest.mark.slow
def test_inverted_boxes_and_odd_areas_count_as_in_pycocotools(root, tmp_path):
    dataset, results = random_case(5)
    for number, one in enumerate([*results[::4], *dataset["annotations"][::5]]):
        one["bbox"] = np.multiply(
            one["bbox"], [1, 1, *[(-1, 1), (1, -1), (-1, -1)][number % 3]]
        ).tolist()
    for one, area in zip(dataset["annotations"], [-1, np.nan, np.inf] * 3, strict=False):
        one["area"] = area
    pred = as_logged(dataset, results, pixels=False)
    result = against(root, config_for(tmp_path, dataset), pred, range(len(pred)), "coco")
    assert result.metrics == pytest.approx(reference(dataset, results, "bbox"), abs=1e-9)
    assert "negative width or height in truth.json" in result.notes["coco_ap"]
    assert "NaN, infinite or negative (9)" in result.notes["coco_ap"]


@pytest.mark.parametrize("field", ["neg_category_ids", "not_exhaustive_category_ids"])
def test_an_lvis_file_is_null_unless_cocos_rules_are_meant(root, tmp_path, field):
    dataset, meant = small_file(), "coco_ap(as_logged=true)"
    dataset["images"][1][field] = []
    config = config_for(tmp_path, dataset)
    result = against(root, config, [found(G, scores=[0.5]), found(G)])
    assert set(result.metrics.values()) == {None}
    assert "LVIS API" in result.notes["coco_ap"]
    assert only_result(root, meant, config=config).metrics[meant] == pytest.approx(0.5)


def test_objects_marked_ignore_count_as_in_pycocotools(root, tmp_path):
    config = config_for(tmp_path, small_file(ignore=1))
    result = against(root, config, [found(G, scores=[0.5]), found(G)])
    assert result.metrics["coco_ap"] == pytest.approx(0.5)
    assert "`ignore`" in result.notes["coco_ap"]


def test_a_file_is_judged_only_on_what_is_used(root, tmp_path):
    dataset = small_file(score=np.nan, segmentation=[[np.inf]], note="\ud800")
    dataset["images"][0].update(height=np.nan, width="unknown")
    dataset["annotations"].append(dataset["annotations"][0] | {"id": 2, "image_id": 9, "bbox": []})
    expected = reference(
        dataset, [{"image_id": 4, "category_id": 0, "bbox": G, "score": 1}], "bbox"
    )
    result = against(root / "boxes", config_for(tmp_path, dataset), [found(G), found()])
    assert result.metrics == pytest.approx(expected)
    config = config_for(tmp_path, small_file(bbox=[], segmentation=[[0, 0, 20, 0, 20, 20, 0, 20]]))
    pred = [found(G, masks=np.ones((1, 20, 20), bool)), {}]
    result = against(root / "masks", config, pred, metrics="coco_mask_ap")
    assert result.metrics == {"coco_mask_ap": pytest.approx(1)}


@pytest.mark.parametrize(
    ("listed", "annotated", "logged"), [(int, int, str), (str, str, int), (int, str, int)]
)
@pytest.mark.slow
def test_an_id_matches_its_text(root, tmp_path, listed, annotated, logged):
    dataset = small_file(image_id=annotated(4))
    dataset["images"] = [{"id": listed(one)} for one in (4, 6)]
    config = config_for(tmp_path, dataset)
    result = against(root, config, [found(G), found()], [logged(4), logged(6)])
    assert result.metrics["coco_ap"] == pytest.approx(1)
    cli("export", root, "--config", config, "-o", tmp_path / "results.json")
    assert json.loads((tmp_path / "results.json").read_text())[0]["image_id"] == listed(4)


def drawn_case(dataset, results, drawn):
    """The files of a resample, in which each draw is an image of its own."""

    def copies(instances):
        return [
            one | {"image_id": place}
            for place, image in enumerate(drawn)
            for one in instances
            if one["image_id"] == image
        ]

    images = [dataset["images"][image] | {"id": place} for place, image in enumerate(drawn)]
    objects = [one | {"id": n} for n, one in enumerate(copies(dataset["annotations"]), 1)]
    return dataset | {"images": images, "annotations": objects}, copies(results)


@pytest.mark.parametrize(
    ("seed", "kind", "by_file", "ties"),
    [
        (0, "bbox", False, True),
        (1, "segm", False, True),
        (2, "bbox", True, True),
        (3, "bbox", False, False),
    ],
)
@pytest.mark.sweep
def test_resamples_equal_pycocotools_on_the_drawn_images(root, tmp_path, seed, kind, by_file, ties):
    dataset, results = random_case(seed)
    if not ties:
        results = [one | {"score": n * 0.618 % 1} for n, one in enumerate(results)]
    size, group = len(dataset["images"]), GROUPS[kind]
    columns = {"pred": as_logged(dataset, results, pixels=False)}
    names, flags = {label: label for label in (0, 1, 7)}, []
    if by_file:
        names = {one["id"]: one["name"] for one in dataset["categories"]}
        flags = ["--config", config_for(tmp_path, dataset)]
    else:
        columns["target"] = as_logged(dataset, dataset["annotations"], pixels=False)
        names[9] = 9
    write_ranks(root, [[(list(range(size)), columns)]], size=size)
    flags += ["--metrics", f"{group},{group}_ap_per_class", "--ci", "--resamples", 2, "--json"]
    intervals = json.loads(cli("run", root, *flags).stdout)["intervals"]

    # Both ends of the interval of two resamples depend on both. A file's images go by their ids.
    first, second = (
        reference(*drawn_case(dataset, results, sorted(drawn) if by_file else drawn), kind, names)
        for drawn in np.random.default_rng(0).integers(size, size=(2, size)).tolist()
    )
    assert intervals[f"{group}_ap"]
    for key, pair in ((key, [first[key], second[key]]) for key in first):
        expected = None if None in pair else pytest.approx(np.quantile(pair, [0.025, 0.975]), 1e-12)
        if expected is not None and key not in intervals:  # one of no width is left out
            assert pair[0] == pytest.approx(pair[1], 1e-12), key
            continue
        assert intervals.get(key) == expected, key


def crowded_images(rng, count, most, **fields):
    """Boxes on a coarse grid, so that IoUs tie and fall on thresholds, and areas on the bounds."""
    images = []
    for size in rng.integers(most + 1, size=count):
        boxes = np.hstack([rng.integers(3, size=(size, 2)), rng.integers(-1, 8, (size, 2))]) * 16.0
        own = {name: rng.choice(values, size) for name, values in fields.items()}
        images.append({"boxes": boxes, "area": boxes[:, 2] * boxes[:, 3], **own})
    return images


def end_to_end(images):
    joined = {name: np.concatenate([one[name] for one in images]) for name in images[0]}
    return Objects(np.array([len(one["labels"]) for one in images]), **joined)


@pytest.mark.parametrize("most", [0, 1, 12, 60, 400])
def test_reweighted_curves_equal_a_new_matching(most):
    rng, classes, count = np.random.default_rng(most), np.array([-1, 2, 5]), 9
    pred = crowded_images(rng, count, most, labels=[-1, 2, 2, 8], scores=np.arange(most + 1) / 4)
    areas = [100, 32**2, 2000, 96**2, 10**4, np.nan, -1]
    target = crowded_images(rng, count, 25, labels=[-1, 2], area=areas, crowd=np.arange(9) == 0)
    matched = Matched(end_to_end(pred), end_to_end(target), classes)
    for drawn in rng.integers(count, size=(4, count)):
        sides = (end_to_end([side[at] for at in drawn]) for side in (pred, target))
        expected = match(*sides, classes, np.arange(count) + 1, np.zeros((count, 2), int))
        curves = ResampledCurves(matched, drawn)
        for area in AREAS:
            np.testing.assert_allclose(curves.precision(area), expected.precision(area), 1e-15)
            for top in MAX_DETECTIONS:
                np.testing.assert_array_equal(curves.recall(area, top), expected.recall(area, top))
