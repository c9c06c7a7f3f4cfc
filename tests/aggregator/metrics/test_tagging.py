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


def random_columns(strict, size=120):
    rng, tags = random.Random(strict), tags_of(strict, ["-PER", "-creative-work", "-地名", ""])
    target = [rng.choices(tags, k=rng.randint(0, 12)) for _ in range(size)]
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
    assert not evaluate(root / "notes", columns, f"entity_f1(strict={strict})").notes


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
    assert "never predicted: 'Y'" in result.notes[macro]


def test_lengths_that_differ_fail_the_evaluation(root):
    batch = (["a", "b"], {"pred": [["O"], ["O"]], "target": [["O"], ["O", "B-X"]]})
    write_ranks(root, [[batch]], size=2)
    assert "id 'b': column 'pred' has 1 tags where 'target' has 2" in failure_of(root)


@pytest.mark.parametrize("pred", [None, [None]])
def test_none_is_null_and_named(root, pred):
    columns = {"pred": [["B-X"], pred], "target": [["B-X"], ["O"]]}
    result = check_metrics(root, columns, {"entity_f1": None}, task="tagging")
    assert "missing values at id 1" in result.notes["entity_f1"]


@pytest.mark.parametrize(
    ("tag", "strict"), [("", "false"), ("U-X", "IOB2"), ("ORG", "IOB2"), ("", "IOB2")]
)
@pytest.mark.sweep
def test_a_tag_outside_the_scheme_is_null_and_named(root, tag, strict):
    name, columns = f"entity_f1(strict={strict})", {"pred": [["O"], [tag]], "target": [["B-X"]] * 2}
    assert f"{tag!r}, first at id 1" in check_metrics(root, columns, {name: None}).notes[name]


@pytest.mark.filterwarnings("ignore:.*seems not to be NE tag")
@pytest.mark.slow
def test_stray_tags_get_seqevals_value_and_a_note(root):
    from seqeval.metrics import f1_score

    rng, tags = random.Random(0), ["O", "B-X", "I-X", "L-X", "U-Y", "[PAD]", "B_X"]
    columns = {name: [rng.choices(tags, k=6) for _ in range(40)] for name in ("pred", "target")}
    expected = {"entity_f1": f1_score(columns["target"], columns["pred"])}
    assert "'[PAD]'" in check_metrics(root, columns, expected).notes["entity_f1"]


@pytest.mark.filterwarnings("ignore:.*seems not to be NE tag")
def test_any_tags_have_seqevals_entities_after_any_other_sample():
    from seqeval.metrics.sequence_labeling import get_entities

    odd = ["O", "B-X", "E-X", "L-X", "ORG", "O-X", "X", ".", "PER"]
    for tags in map(list, itertools.product(odd, repeat=3)):
        expected = {(a - 2, b - 1, kind) for kind, a, b in get_entities([["B-X"], tags])[1:]}
        reaches_back = any(start < 0 for start, _, _ in expected)
        assert tagging._entities_of_any_tags(tags) == (None if reaches_back else expected), tags


@pytest.mark.parametrize(
    ("pred", "target", "strict", "value", "words"),
    [
        ("the cat", "the cat", "false", None, "A tag must be"),
        ("LABEL_1 LABEL_0", "LABEL_1 LABEL_0", "false", None, "A tag must be"),
        ("B-PERSON O", "B-PER O", "false", 0, "Spell them in the same way"),
        ("I-X B-X", "I-X B-X", "IOB2", 1, "names the targets' scheme"),
    ],
)
def test_other_forms_of_tags_are_said(root, pred, target, strict, value, words):
    name = f"entity_f1(strict={strict})"
    result = evaluate(root, {"pred": [pred.split()], "target": [target.split()]}, name)
    assert result.metrics[name] == value
    assert words in result.notes[name]
