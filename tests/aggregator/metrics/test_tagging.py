"""Entity metrics against seqeval."""

import itertools
import json
import random

import numpy as np
import pytest

from aggregator.metrics import tagging
from tests.support.jobs import evaluate, failure_of, write_ranks
from tests.support.metric_harness import check_metrics

pytestmark = pytest.mark.filterwarnings("ignore:.*ill-defined")

RATIOS = ("precision", "recall", "f1")
PREFIXES = {
    "false": "BIES",
    "IOB1": "BI",
    "IOB2": "BI",
    "IOE1": "IE",
    "IOE2": "IE",
    "IOBES": "BIES",
    "BILOU": "BILU",
}


def tags_of(strict, types):
    return ["O", *(prefix + kind for prefix in PREFIXES[strict] for kind in types)]


def well_formed(tags, strict):
    """Puts O in place of the tags that form no entity."""
    from seqeval import scheme

    while strict != "false":
        entities = scheme.Tokens(tags, getattr(scheme, strict)).entities
        inside = {at for one in entities for at in range(one.start, one.end)}
        if tags == (tags := [tag if at in inside else "O" for at, tag in enumerate(tags)]):
            break
    return tags


def random_columns(strict, size=120):
    rng, tags = random.Random(strict), tags_of(strict, ["-PER", "-creative-work", "-地名", ""])
    target = [rng.choices(tags, k=rng.randint(0, 12)) for _ in range(size)]
    target = [well_formed(one, strict) for one in target]
    pred = [[rng.choice(tags) if rng.random() < 0.2 else tag for tag in one] for one in target]
    return {"pred": pred, "target": target}


def seqeval(columns, strict):
    from seqeval import metrics, scheme

    mode = {} if strict == "false" else {"mode": "strict", "scheme": getattr(scheme, strict)}
    report = metrics.classification_report(
        columns["target"], columns["pred"], output_dict=True, **mode
    )
    expected = {}
    for (row, values), ratio in itertools.product(report.items(), RATIOS):
        name = f"entity_{ratio}_per_type(strict={strict})/{row}"
        if row.endswith(" avg"):
            name = f"entity_{ratio}(average={row.split()[0]},strict={strict})"
        expected[name] = values[ratio.replace("f1", "f1-score")]
    return expected


def check_against_seqeval(root, columns, strict, logged=None):
    expected = seqeval(columns, strict)
    names = sorted({name.partition("/")[0] for name in expected})
    result = check_metrics(root, logged or columns, expected, metrics=names)
    assert set(result.metrics) == set(expected)
    return result.metrics


@pytest.mark.parametrize("strict", PREFIXES)
@pytest.mark.sweep
def test_random_tags_equal_seqeval(root, strict):
    check_against_seqeval(root, random_columns(strict), strict)


@pytest.mark.parametrize("strict", PREFIXES)
def test_every_short_sequence_has_seqevals_entities(strict):
    from seqeval import scheme
    from seqeval.metrics.sequence_labeling import get_entities

    for tags in map(list, itertools.product(tags_of(strict, ["-X", "-Y"]), repeat=4)):
        if strict == "false":
            expected = [(start, last + 1, kind) for kind, start, last in get_entities(tags)]
        else:
            entities = scheme.Tokens(tags, getattr(scheme, strict)).entities
            expected = [(entity.start, entity.end, entity.tag) for entity in entities]
        assert list(tagging._entities(tags, tagging._SCHEMES[strict])) == expected, tags


def test_a_weight_counts_as_repeats_do(root):
    columns, weight = random_columns("false"), np.arange(120) % 3
    rows = np.repeat(np.arange(120), weight)
    repeated = {name: [tags[row] for row in rows] for name, tags in columns.items()}
    check_against_seqeval(root, repeated, "false", {**columns, "weight": weight})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("system", "strict", "f1"),
    [
        ("uh_ritual", "false", 0.4186320754716981),
        ("spinningbytes", "false", 0.40777719390436157),
        ("spinningbytes", "IOB2", 0.4130551096843232),
    ],
)
def test_wnut(root, data, system, strict, f1):
    lines = (data / "ner" / "predictions.jsonl").read_bytes().splitlines()
    rows = [json.loads(line) for line in lines]
    columns = {"pred": [row[system] for row in rows], "target": [row["target"] for row in rows]}
    found = check_against_seqeval(root, columns, strict)
    assert found[f"entity_f1(average=micro,strict={strict})"] == pytest.approx(f1, abs=1e-12)
    usual = evaluate(
        root / "usual", columns, None if strict == "false" else "entity_f1(strict=IOB2)"
    )
    assert (None in usual.metrics.values(), usual.notes) == (False, {})


def test_the_usual_metrics(root):
    result = evaluate(root, {"pred": [["B-X", "B-Y"]], "target": [["B-X", "O"]]})
    assert result.metrics == {
        "entity_precision": 0.5,
        "entity_recall": 1.0,
        "entity_f1": 2 / 3,
        "entity_f1_per_type/X": 1.0,
        "entity_f1_per_type/Y": 0.0,
    }


def test_a_zero_denominator_is_null_or_noted(root):
    nothing = {"pred": [["O"], []], "target": [["O"], []]}
    check_metrics(root / "nothing", nothing, {"entity_f1": None, "entity_f1_per_type": None})
    unsaid = {"pred": [["O"]], "target": [["B-X"]]}
    check_metrics(root / "unsaid", unsaid, {"entity_precision": None, "entity_f1": 0.0})
    macro, per_type = "entity_precision(average=macro)", "entity_precision_per_type"
    columns = {"pred": [["B-X", "O"]], "target": [["B-X", "B-Y"]]}
    result = check_metrics(
        root, columns, {macro: 0.5, f"{per_type}/Y": None}, metrics=[macro, per_type]
    )
    assert "never predicted counts as 0: 'Y'" in result.notes[macro]


def test_lengths_that_differ_fail_the_evaluation(root):
    batch = (["a", "b"], {"pred": [["O"], ["O"]], "target": [["O"], ["O", "B-X"]]})
    write_ranks(root, [[batch]], size=2)
    assert "id 'b': column 'pred' has 1 tags where 'target' has 2" in failure_of(root)


@pytest.mark.parametrize("target", [None, [None]])
def test_a_target_of_none_is_null_and_named(root, target):
    columns = {"pred": [["B-X"], ["O"]], "target": [["B-X"], target]}
    result = check_metrics(root, columns, {"entity_f1": None}, task="tagging")
    assert "missing values at id 1" in result.notes["entity_f1"]


@pytest.mark.parametrize("tag", ["", "[PAD]", "U-X", None])
def test_a_stray_predicted_tag_is_no_entity(root, tag):
    result = evaluate(root, {"pred": [["B-X"], ["B-X"], [tag]], "target": [["B-X"]] * 3})
    assert result.metrics["entity_f1"] == 0.8
    assert "counts as O. This applies to 1 of 3 rows: ids 2." in result.notes["entity_f1"]


@pytest.mark.parametrize(
    ("pred", "target", "strict", "words"),
    [
        ("the cat", "the cat", "false", "`target` has tags other than"),
        ("B-X O", "B-X [PAD]", "false", "without padding"),
        ("U-X", "U-X", "false", "strict=BILOU"),
        ("LABEL_1 LABEL_0", "B-X O", "false", "`pred` has tags other than"),
        ("I-X B-X", "I-X B-X", "IOB2", "Name the targets' own"),
    ],
)
def test_tags_of_another_scheme_are_null_with_the_fix(root, pred, target, strict, words):
    name = f"entity_f1(strict={strict})"
    result = evaluate(root, {"pred": [pred.split()], "target": [target.split()]}, name)
    assert result.metrics[name] is None
    assert words in result.notes[name]
