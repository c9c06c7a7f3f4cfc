"""`exact_match(extract=...)`, alone and with a vote."""

import json

import pytest

from aggregator.metrics.text.extraction import Extraction
from tests.support.evaluations import log
from tests.support.jobs import evaluate, only_result

NUMBER = "exact_match(extract=number)"


def is_right(kind, pred, target, pattern=None):
    said, meant = Extraction(kind, pattern).said_and_meant(pred, [target])
    return said in meant


@pytest.mark.parametrize(("system", "right"), [("6b_verification", 515), ("175b_finetuning", 458)])
def test_every_published_mark_of_gsm8k(root, data, system, right):
    key, solved = (
        [json.loads(line) for line in (data / f"gsm8k/{name}.jsonl").read_bytes().splitlines()]
        for name in ("answers", system)
    )
    columns = {
        "pred": [one["solution"] for one in solved],
        "target": [one["ground_truth"] for one in key],
    }
    result = evaluate(root, columns, [NUMBER, f"{NUMBER[:-1]}, per=index, as=each)"])
    assert result.tables["each"]["value"] == [float(one["is_correct"]) for one in solved]
    assert result.metrics[NUMBER] == right / 1319


def test_numbers_are_compared_by_value():
    same = {
        "So $1,000.00.": "1000",
        r"\boxed{1{,}200}": "#### 1200",
        r"-\frac{1}{2}": "-.5",
        "a loss: -$5": "\u22125",
        "pages 3-7": "7",
        "1,2,3": "3",
        "1e-3": "0.001",
        "<think>4</think>5": "5",
        "9" * 5000: "9" * 5000,
    }
    assert [pred for pred in same if not is_right("number", pred, same[pred])] == []
    other = {"3/4": "4", "-2": "2", "1/0": "0", "<think>it is 4": "4", "4</think>Unsure": "4"}
    assert [pred for pred in other if is_right("number", pred, other[pred])] == []


def test_the_letter_that_is_given_as_the_answer():
    letters = {
        "b": "B",
        " (C) Paris": "C",
        "D. A dog": "D",
        "(A) is wrong. The answer is **B**.": "B",
        "Answer: A\nNo, the answer is option (C)": "C",
        "The answer is A because it is.": "A",
        r"So \boxed{\text{E}}": "E",
        "<think>The answer is A</think>I pick\nB": "B",
        "A dog barks. I agree.": None,
        "Answer: I do not know": None,
        "The answer is B or C": None,
        "The answer is Berlin": None,
        "A. one\nB. two": None,
    }
    assert (
        dict(zip(letters, Extraction("choice", None).answers([*letters]), strict=True)) == letters
    )


def test_a_pattern_comes_from_the_config(root, tmp_path):
    name, config = "exact_match(extract=pattern)", tmp_path / "config.toml"
    log(root, {"pred": ["So: a\nSo: b ", "So: c", "d"], "target": ["b", "So: c", "d"]}, 3)
    assert "needs a regular expression" in only_result(root, name).notes[name]
    config.write_text("options = { pattern = '(' }")
    assert "no regular expression" in only_result(root, name, config=config).notes[name]
    config.write_text("options = { pattern = 'So: (.+)' }")
    result = only_result(root, [name, f"stderr:{name}"], config=config)
    assert result.metrics == pytest.approx({name: 2 / 3, f"stderr:{name}": 1 / 3})


def test_no_answer_is_wrong_and_no_key_is_null(root):
    result = evaluate(root / "a", {"pred": ["0", "none", ""], "target": ["0"] * 3}, NUMBER)
    assert result.metrics[NUMBER] == 1 / 3
    assert "counts as wrong. This applies to 2 of 3 rows" in result.notes[NUMBER]
    result = evaluate(root / "b", {"pred": ["1", "none"], "target": ["1", "none"]}, NUMBER)
    assert result.metrics[NUMBER] is None
    assert "No answer was found in `target`" in result.notes[NUMBER]


@pytest.mark.parametrize("kind", ["number", pytest.param("math", marks=pytest.mark.slow)])
def test_the_extracted_answers_vote(root, kind):
    pred = ["It is 3", "I give up", "I give up", "I give up", "It is 0.5", r"So $\frac{1}{2}$"]
    log(root, {"pred": pred, "target": ["1/2"] * 6, "draw": [*range(6)]}, 6, [0] * 6)
    name = f"exact_match(extract={kind}, group=index, pool=vote)"
    result = only_result(root, [name, "exact_match(group=index, pool=vote)"])
    assert result.metrics == {name: 1, "exact_match(group=index, pool=vote)": 0}
    assert "no answer was found had no vote" in result.notes[name]


@pytest.mark.slow
def test_a_time_out_is_no_wrong_answer_unless_it_is_asked_to_be(root):
    log(root, {"pred": ["4", r"\boxed{9^{9^{9^{9}}}}"], "target": ["4", "5"]}, 2, world_size=1)
    exact, lenient = "exact_match(extract=math)", "exact_match(extract=math, timeout=wrong)"
    result = only_result(root, [exact, lenient])
    assert result.metrics == {exact: None, lenient: 0.5}
    assert all(said in result.notes[exact] for said in ("out of time", "9^{9", "timeout=wrong"))


@pytest.mark.slow
def test_formulas_are_compared_by_math_verify():
    assert is_right("math", r"<think>$1$</think>So \boxed{\sqrt{12}}.", r"2\sqrt{3}")
    assert is_right("math", "The answer is $1 + x$", "x+1")
    assert not is_right("math", "The answer is 2", r"2\sqrt{3}")
    assert Extraction("math", None).answers(["", "I give up"]) == [None, None]


@pytest.mark.parametrize(
    ("kind", "text", "answer"),
    [
        ("number", r"2\frac{1}{2}", 2.5),
        ("number", r"\boxed{\frac12}", 0.5),
        ("number", "-2 1/2 cups", -2.5),
        ("number", "24 cm^2", 24),
        ("number", r"\boxed{24} \text{ m}^2", 24),
        ("number", "It is \u20133", -3),
        ("number", "pages 2\u20133", 3),
        ("choice", "The correct answer is B. Answer choice C is incorrect.", "B"),
        ("choice", "Answer: B\nAnswer A is wrong.", "B"),
        ("choice", "The answer is not (A).", None),
        ("choice", "<answer>B</answer>", "B"),
        ("choice", '{"answer": "B"}', "B"),
        ("choice", "The answer is (b).", "B"),
        ("choice", "The answer is A given the data.", "A"),
    ],
)
def test_mixed_numbers_units_and_letters_that_are_ruled_out(kind, text, answer):
    assert Extraction(kind, None).answers([text]) == [answer]
