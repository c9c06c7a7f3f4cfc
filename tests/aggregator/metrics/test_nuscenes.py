import json
import math

import numpy as np
import pytest

from aggregator.metrics.nuscenes.rules import ATTRIBUTES, CLASSES
from tests.support import nuscenes_devkit
from tests.support.jobs import failure_of, only_result, share_out, write_ranks
from tests.support.metric_harness import check_metrics
from tests.support.processes import cli

TASK = {"task": "detection3d"}
ORIGIN = [0.0, 0.0, 0.0]


def box(x=0.0, y=0.0, name="car", score=None, **fields):
    return {
        "translation": [x, y, 1.0],
        "size": [2.0, 4.0, 1.5],
        "rotation": [1.0, 0.0, 0.0, 0.0],
        "velocity": [0.0, 0.0],
        "detection_name": name,
        "attribute_name": "",
        **({"num_pts": 5} if score is None else {"detection_score": score}),
        **fields,
    }


def without(fields, *keys):
    return {key: value for key, value in fields.items() if key not in keys}


def scenes(seed, count=30, *, targets=24, preds=40, spread=45, classes=CLASSES, grid=False):
    """On a grid, scores and distances tie, and boxes lie exactly on thresholds and ranges."""
    random = np.random.default_rng(seed)

    def snap(values):
        return np.round(values * 2) / 2 if grid else values

    def one(centre, name, **fields):
        velocity = random.normal(0, 0.4, 2) if random.random() < 0.85 else np.full(2, np.nan)
        return box(
            *snap(centre).tolist(),
            name,
            size=random.uniform(1, 4, 3).tolist(),
            rotation=(random.normal(size=4) * [1, 0.1, 0.1, 0.4]).tolist(),
            velocity=velocity.tolist(),
            attribute_name=str(random.choice(ATTRIBUTES[:3] if seed % 2 else ATTRIBUTES)),
            **fields,
        )

    def sample():
        ego = snap(random.uniform(-900, 900, 2))
        places = [
            (ego + random.uniform(-spread, spread, 2), str(random.choice(classes)))
            for _ in range(max(targets, preds))
        ]
        real = places[: random.integers(targets + 1) if count < 100 else targets]
        found = []
        for number in range(random.integers(preds + 1) if count < 100 else preds):
            centre, name = places[random.integers(len(real)) if real and number % 3 else number]
            score = round(random.random(), 1) if grid else random.random()
            found.append(one(centre + random.normal(0, 0.8, 2), name, score=score))
        racks = [one(centre + random.normal(0, 0.7, 2), "car") for centre, _ in real[::4]]
        return {
            "pred": found,
            "target": [one(*place, num_pts=int(random.integers(8))) for place in real],
            "ego_translation": [*ego.tolist(), 0.0],
            "bike_racks": [{k: r[k] for k in ("translation", "size", "rotation")} for r in racks],
        }

    samples = [sample() for _ in range(count)]
    tokens = [random.bytes(8).hex() for _ in samples]
    return tokens, {name: [one[name] for one in samples] for name in samples[0]}


def at_origin(pred, target):
    tokens = list("abcdefgh"[: len(pred)])
    return tokens, {"pred": pred, "target": target, "ego_translation": [ORIGIN] * len(pred)}


CASES = {
    "scattered": scenes(0),
    "tied": scenes(1, grid=True),
    "crowded": scenes(2, 12, spread=4, classes=["car", "barrier"], grid=True),
    "cycles": scenes(3, 12, spread=10, classes=["bicycle", "motorcycle", "traffic_cone"]),
    "sparse": scenes(4, 40, targets=6, preds=2),
    "no boxes in one sample": at_origin([[box(score=0.9)], []], [[box()], [box()]]),
    "on the limits": at_origin(
        [[box(m, score=0.5)] for m in (0.5, 1.0, 2.0, 4.0)]
        + [[box(30.0, 40.0, score=0.9), box(0.0, 29.9, "barrier", 0.3, rotation=[0, 0, 0, 1])]]
        + [[box(score=1.0, num_pts=0), box(9.0, name="bus", score=0.0)]],
        [[box()]] * 4
        + [[box(30.0, 39.9), box(0.0, 30.0, "barrier"), box(0.0, 29.0, "barrier")]]
        + [[box(num_pts=0), box(9.0, name="bus")]],
    ),
    "500 boxes": at_origin([[box(n / 20, score=n / 500) for n in range(500)]], [[box(24.0)]]),
    "no rotation, and no size where nothing matches": at_origin(
        [[box(score=0.9, rotation=[0.0] * 4), box(20.0, score=0.5, size=[0.0, -1.0, 1.0])]],
        [[box(rotation=[0.8, 0.0, 0.0, 0.6]), box(-20.0, size=[0.0] * 3)]],
    ),
    "no velocities": at_origin([[box(score=0.9, velocity=[math.nan] * 2)]], [[box()]]),
}


@pytest.fixture(scope="module")
def devkit(tmp_path_factory):
    found = nuscenes_devkit.score(tmp_path_factory.mktemp("devkit"), CASES.values())
    return dict(zip(CASES, found, strict=True))


def check(root, tokens, columns, expected, **options):
    return check_metrics(root, columns, expected, ids=tokens, metrics="nuscenes", **TASK, **options)


def log(root, tokens, columns, **options):
    ranks = share_out(columns, np.arange(len(tokens)), 1, 16, tokens)
    write_ranks(root, ranks, size=len(tokens), **{**TASK, **options})


def result_of(root, tokens, columns, **options):
    log(root, tokens, columns)
    return only_result(root, **options)


def config_for(folder, truth, encoding="utf-8"):
    text = truth if isinstance(truth, str) else json.dumps(truth, indent=1)
    (folder / "truth.json").write_text(text, encoding=encoding, newline="\r\n")
    (folder / "config.toml").write_text('ground_truth = "truth.json"')
    return folder / "config.toml"


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_equals_the_devkit(root, devkit, case):
    assert check(root, *CASES[case], devkit[case]).metrics.keys() == devkit[case].keys()


@pytest.mark.slow
def test_matching_in_chunks_equals_the_devkit(root, devkit, monkeypatch):
    monkeypatch.setattr("aggregator.metrics.nuscenes.matching._PREDICTIONS_PER_CHUNK", 7)
    assert result_of(root, *CASES["crowded"]).metrics == pytest.approx(devkit["crowded"], abs=1e-9)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.slow
def test_targets_from_a_file(root, tmp_path, devkit, encoding):
    tokens, columns = CASES["tied"]
    config = config_for(tmp_path, nuscenes_devkit.ground_truth(tokens, columns)[::-1], encoding)
    result = check(root, tokens, {"pred": columns["pred"]}, devkit["tied"], config=config)
    assert not result.notes


@pytest.mark.slow
def test_the_targets_own_ego_translation_places_the_ego(root, devkit):
    tokens, columns = CASES["on the limits"]
    shifted = {
        name: [
            [
                {
                    **one,
                    "translation": np.add(one["translation"], [512, 0, 0]),
                    "ego_translation": one["translation"] if name == "target" else ORIGIN,
                }
                for one in boxes
            ]
            for boxes in columns[name]
        ]
        for name in ("pred", "target")
    }
    assert "range" not in check(root, tokens, shifted, devkit["on the limits"]).notes["nds"]


def test_a_sample_with_no_boxes(root):
    expected = {f"nuscenes_ap/car/{metres}": 40 / 90 for metres in (0.5, 1, 2, 4)}
    expected |= {"nuscenes_ap/bus": 0, "nuscenes_map": 4 / 90}
    result = check(root, *CASES["no boxes in one sample"], expected)
    assert "no target has AP 0 and errors of 1: truck, bus" in result.notes["nuscenes_map"]


@pytest.mark.parametrize(("pred", "target"), [([], [box()]), ([box(score=0.5)], []), ([], [])])
def test_no_boxes_at_all_score_zero(root, pred, target):
    check(root, *at_origin([pred] * 3, [target] * 3), {"nds": 0, "nuscenes_ate": 1})


def test_samples_that_differ_from_the_split_get_no_number(root, tmp_path):
    def split(tokens):
        return config_for(tmp_path, [{"sample_token": one, "target": [box()]} for one in tokens])

    result = result_of(root, ["a", "c"], {"pred": [[box(score=0.9)]] * 2}, config=split("ab"))
    assert (result.state, result.metrics) == ("failed", {})
    assert "Missing: 'b'. Unexpected: 'c'." in result.error
    assert only_result(root, config=split("ac")).metrics["nuscenes_ap/car"] == pytest.approx(1)


def test_yaw_stands_in_for_rotation(root):
    pred = [without(box(score=0.9, yaw=0.7), "rotation"), box(9.0, name="bus", score=0.9)]
    target = [box(rotation=[math.cos(0.1), 0, 0, math.sin(0.1)]), box(9.0, name="bus")]
    check(root, *at_origin([pred], [target]), {"nuscenes_aoe": (0.5 + 0 + 7) / 9})


def test_notes_say_what_could_not_be_applied(root):
    pred = [[without(box(70.0, name="bicycle", score=0.9), "velocity")]]
    result = result_of(root, ["a"], {"pred": pred, "target": [[box(70.0, name="bicycle")]]})
    assert result.metrics["nuscenes_ap/bicycle"] == pytest.approx(1)
    for words in ("No range filter was applied to 'a'", "No bike_racks", "pred has velocity"):
        assert words in result.notes["nds"]


def test_boxes_in_another_frame_get_a_note(root):
    result = result_of(root, *at_origin([[box(600.0, score=0.9)]], [[box(600.0)]]))
    assert "Every target was filtered out" in result.notes["nds"]


def test_no_targets_is_null(root):
    result = result_of(root, ["a"], {"pred": [[box(score=0.9)]]})
    assert result.metrics["nds"] is None
    assert "ground_truth" in result.notes["nds"]


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("pred", [box(math.nan, score=0.9)]),
        ("pred", [box(score=math.nan)]),
        ("target", [box(size=[1, math.nan, 1])]),
        ("target", None),
        ("ego_translation", [math.nan, 0.0, 0.0]),
    ],
)
def test_nan_is_null_and_names_the_id(root, column, value):
    tokens, columns = at_origin([[box(score=0.9)]] * 2, [[box()]] * 2)
    columns[column][1] = value
    result = result_of(root, tokens, columns)
    assert result.metrics["nds"] is None
    assert "at id 'b'" in result.notes["nds"]


def test_a_pred_of_none_has_no_boxes(root):
    tokens, columns = at_origin([[box(score=0.9)], []], [[box()]] * 2)
    empty = result_of(root / "empty", tokens, columns)
    columns["pred"][1] = None
    result = result_of(root / "none", tokens, columns)
    assert result.metrics == empty.metrics
    assert "No answer" in result.notes["nds"]


@pytest.mark.parametrize(
    ("boxes", "words"),
    [
        ([box(score=0.9), box(name="Car", score=0.9)], "in box 1, the detection_name 'Car'"),
        ([box(score=0.9, attribute_name="parked")], "'vehicle.parked'"),
        ([box(score=0.9, velocity=[1.0, 2.0, 3.0])], "velocity that is not 2 numbers"),
        ([box(score=0.9, num_pts="many")], "num_pts that is not a number"),
        ([box(score=0.9, size=[1.0, 0.0, 1.0])], "size that is not above 0"),
        ([box(math.inf, score=0.9)], "infinite translation"),
        ([box(score=-2.0)], "negative detection_score"),
        ([without(box(score=0.9), "size")], "no size"),
        ([without(box(score=0.9), "rotation")], "no rotation or yaw"),
        ([box(score=0.9)] * 501, "501 boxes"),
    ],
)
def test_an_impossible_box_fails_and_names_the_id(root, boxes, words):
    log(root, *at_origin([[box(score=0.9)], boxes], [[box()]] * 2))
    error = failure_of(root)
    assert "id 'b': column 'pred'" in error
    assert words in error


def item(token="a", **fields):
    return {"sample_token": token, "target": [box()], **fields}


@pytest.mark.parametrize(
    ("truth", "words"),
    [
        ('[{"sample_token": "a",', "not valid JSON"),
        ({"results": {}}, "must be a list"),
        ([{"sample_token": "a"}], "item 0 must be"),
        ([item(), item()], "several items for 'a'"),
        ([item(), item("b", target=[box(size="big")]), item("c")], "id 'b': a value in 'target'"),
        ([item(target=[box(name="vehicle.car")])], "detection_name 'vehicle.car'"),
        ([item(target=[box(math.nan)])], "NaN"),
        ([item(ego_translation=[1, 2])], "not 3 numbers"),
        ([item(bike_racks={})], "must be a list of boxes"),
    ],
)
def test_a_bad_file_is_null_and_says_where(root, tmp_path, truth, words):
    result = result_of(root, ["a"], {"pred": [[box(score=1)]]}, config=config_for(tmp_path, truth))
    assert result.metrics["nds"] is None
    assert "truth.json" in result.notes["nds"]
    assert words in result.notes["nds"]


@pytest.mark.slow
def test_the_devkit_loads_an_export_and_gives_our_figures(tmp_path):
    cases, ours = [], []
    for name in ("tied", "on the limits"):
        ours.append(result_of(tmp_path / name, *CASES[name]).metrics)
        done = cli("export", tmp_path / name, "-o", submission := tmp_path / f"{name}.json")
        assert done.returncode == 0, done.stderr
        cases.append((*CASES[name], submission))
    for found, expected in zip(ours, nuscenes_devkit.score(tmp_path, cases), strict=True):
        assert found == pytest.approx(expected, abs=1e-9)


def test_export_refuses_what_the_devkit_would(root, tmp_path):
    result_of(root, *at_origin([[box(score=0.9)], [box(score=math.nan)]], [[], []]))
    done = cli("export", root, "-o", tmp_path / "submission.json")
    assert done.returncode != 0
    assert "id 'b'" in done.stderr
    assert not (tmp_path / "submission.json").exists()


def test_a_file_is_judged_only_on_what_is_used(root, tmp_path):
    odd = {"detection_score": math.inf, "instance": "x", "num_pts": "5", "ego_translation": "?"}
    rack = box(9.0, name="static_object.bicycle_rack", velocity=None)
    truth = [
        item("1", target=[box(**odd)], ego_translation=ORIGIN, bike_racks=[rack], scene=math.nan),
        item(2, target=[box(instance=7, detection_score="")], ego_translation=ORIGIN),
    ]
    pred = {"pred": [[box(score=0.9)]] * 2}
    result = result_of(root / "file", [1, 2], pred, config=config_for(tmp_path, truth))
    assert result.metrics["nuscenes_ap/car"] == pytest.approx(1)
    config = config_for(tmp_path, [item(one, ego_translation="unknown") for one in (1, 2)])
    logged = {**pred, "ego_translation": [ORIGIN] * 2}
    assert result_of(root / "logged", ["1", "2"], logged, config=config).metrics == result.metrics


def turned(yaw):
    return [math.cos(yaw / 2), 0.0, 0.0, math.sin(yaw / 2)]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda one, yaw: {}, None),
        (lambda one, yaw: {"rotation": None, "yaw": yaw}, None),
        (lambda one, yaw: {"detection_score": 100 * one["detection_score"]}, None),
        (lambda one, yaw: {"rotation": None, "yaw": math.degrees(yaw)}, "Convert degrees"),
        (lambda one, yaw: {"rotation": np.roll(turned(yaw), -1).tolist()}, "written x, y, z, w"),
    ],
)
@pytest.mark.slow
def test_other_conventions_make_what_they_spoil_null(root, change, words):
    yaws = [0.5, 2.0, math.pi]
    target = [[box(605.0, rotation=turned(yaw))] for yaw in yaws]
    pred = [[one | {"detection_score": 0.9}] for (one,) in target]
    pred = [[one | change(one, yaw)] for (one,), yaw in zip(pred, yaws, strict=True)]
    columns = {"pred": pred, "target": target, "ego_translation": [[600.0, 0.0, 0.0]] * 3}
    result = result_of(root, list("abc"), columns)
    null = [name for name, value in result.metrics.items() if value is None]
    assert null == ["nds", "nuscenes_aoe"] * bool(words)
    if words:
        assert words in result.notes["nds"]
        meant = "nds(as_logged=true)"
        assert only_result(root, meant).metrics[meant] > 0
    else:
        assert result.metrics["nuscenes_aoe"] == pytest.approx(8 / 9)
