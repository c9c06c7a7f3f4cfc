import pytest

from tests.support.cards import views_of

LONG = " ".join(f"w{number}" for number in range(1600))
# A prediction and its references, then the runs that are marked in each line.
CASES = {
    "words": ("the cat sat down", ["the dog sat"], [["cat", "down"], ["dog"]]),
    "chinese": ("今天天气很好", ["今天天气不好"], [["很"], ["不"]]),
    "thai": ("ฉันกินข้าว", ["ฉันกันข้าว"], [["กิ"], ["กั"]]),
    "hindi": ("मैं किताब पढ़ता", ["मैं कातिब पढ़ता"], [["किताब"], ["कातिब"]]),
    "several": ("a b c", ["x y z", "a b d"], [["c"], ["d"], ["x y z"]]),
    "late": (f"{LONG} yes {LONG}", [f"{LONG} no {LONG}"], [["yes"], ["no"]]),
    "far apart": (f"a {LONG} b", [f"c {LONG} d"], [["a"], ["c"]]),
    "one long word": ("x" * 4100 + "a", ["x" * 4100 + "b"], [["a"], ["b"]]),
    "case": ("Hello, you", ["hello you"], [[], []]),
    "symbols": ("a < b 👍", ["a > b 👎"], [["<", "👍"], [">", "👎"]]),
    "sign": ("-8 in covid-19", ["8 in covid 19"], [["-"], []]),
    "spaces": ("a  b", ["a b"], [[], []]),
    "empty": ("", ["a"], [[], ["a"]]),
}


def runs(view, *marks):
    return [[text.strip() for text, m in one["parts"] if m in marks] for one in view["lines"]]


@pytest.mark.slow
def test_the_words_that_differ_are_marked(root):
    pred, target, _ = map(list, zip(*CASES.values(), strict=True))
    found = views_of(root, {"pred": pred, "target": target}, metrics=["exact_match"])
    views = dict(zip(CASES, found, strict=True))
    marked = {name: runs(view, "false", "missed") for name, view in views.items()}
    assert marked == {name: case[2] for name, case in CASES.items()}
    assert runs(views["case"], "slight") == [["Hello,"], ["hello"]]
    assert [one["name"] for one in views["several"]["lines"]][1:] == ["target 2", "target 1"]
    assert runs(views["late"], "gap") == [["… 1,595 more …"] * 2] * 2
    assert views["spaces"]["note"] == "They differ only in spaces."
    assert "Only 1,500 words" in views["far apart"]["note"]


def test_extracted_answers_are_given_in_place_of_marks(root):
    columns = {"pred": [f"{LONG} so 3.50.", "No idea."], "target": ["3.5", "4"]}
    right, lost = views_of(root, columns, metrics=["exact_match(extract=number)"])
    assert runs(right, "false", "missed", "slight") == [[], []]
    assert right["lines"][0]["parts"][-1][0].endswith("so 3.50.")
    assert right["note"] == "Its answer is 3.5, and the target's is 3.5."
    assert lost["note"] == "Its answer is not found, and the target's is 4."
