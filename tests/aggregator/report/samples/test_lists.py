"""The views of tags, tokens, labels, rankings and values."""

import numpy as np

from tests.support.cards import cards_of, views_of


def table(view):
    return [row.get("gap") or (*row["cells"], row.get("mark")) for row in view["rows"]]


def differing(view):
    items = (one for one in view["items"] if one.get("pred"))
    return [(one["at"], one["word"], one["target"], one["pred"]) for one in items]


def test_a_late_tag_is_shown_under_its_word(root):
    words = [f"w{at}" for at in range(300)]
    columns = {"pred": [["O"] * 300], "target": [["O"] * 299 + ["B-LOC"]], "tokens": [words]}
    _, (card,) = cards_of(root, columns)
    assert (differing(card["views"][0]), card["fields"]) == ([(299, "w299", "B-LOC", "O")], [])


def test_tokens_leave_out_the_ignored_and_count_what_is_cut(root):
    target = np.array([[-100, 0, 1] + [-100] * 147, [1] * 150])
    columns = {"logits": np.tile([1.0, 0.0], (2, 150, 1)), "target": target}
    few, many = views_of(root, columns, 'class_names = ["no", "yes"]', task="tokens")
    assert differing(few) == [(2, None, "yes", "no")]
    assert few["note"] == "1 of 2 differ. 148 more are ignored."
    assert many["items"][-1] == {"gap": "… 48 more, 48 differ …"}


def test_multilabel_takes_the_metrics_threshold(root):
    probs, target = np.zeros((2, 1, 500))
    probs[0, [7, 8, 400, 499]] = 0.9, 0.9, 0.30001, 0.2
    target[0, [7, 8, 499]] = 1, -100, 1
    columns = {"probs": probs, "target": target}
    (view,) = views_of(root, columns, task="multilabel", metrics=["f1_macro(threshold=0.3)"])
    assert table(view) == [
        ("400", "false", "0.30001", "false"),
        ("499", "missed", "0.2", "missed"),
        ("7", "matched", "0.9", "matched"),
    ]
    assert view["note"] == "2 of 499 labels differ. 1 more are unknown."


def test_each_head_of_a_classification_has_its_view(root):
    columns = {
        "many": {"probs": np.array([[0.5, 0.3, 0.15, 0.04, 0.01]]), "target": [4]},
        "binary": {"logits": [0.0], "target": [0]},
        "named": {"pred": ["cat"], "target": ["dog"]},
        "ignored": {"pred": [1], "target": [-100]},
    }
    _, (card,) = cards_of(root, columns, task="classification")
    views = {view["head"]: view for view in card["views"]}
    assert table(views["many"]) == [
        ("0", "predicted", "0.5", "false"),
        ("1", "", "0.3", None),
        ("2", "", "0.15", None),
        ("4", "target", "0.01", "missed"),
    ]
    assert table(views["binary"])[0] == ("0", "right", "0.5", "matched")
    assert table(views["named"]) == [("dog", "target", "missed"), ("cat", "predicted", "false")]
    assert views["ignored"]["note"] == "Shown as text. Its target is ignored."
    assert {one["name"] for one in card["fields"]} == {"ignored/pred", "ignored/target"}


def test_a_ranking_shows_the_relevant_documents_wherever_they_are(root):
    ids, scores = [f"d{at:02}" for at in range(60)], -np.arange(60.0)
    scores[1] = scores[0] = 1
    columns = {"ids": [ids], "scores": [scores], "relevance": [{"d00": 1, "d50": 2, "lost": 1}]}
    result, (card,) = cards_of(root, columns)
    rows = table(card["views"][0])
    assert rows[:2] == [("1", "d01", "1", "", None), ("2", "d00", "1", "1", "matched")]
    assert result.metrics["mrr"] == 1 / 2
    assert rows[10:] == [
        "… 40 more …",
        ("51", "d50", "-50", "2", "matched"),
        "… 9 more …",
        ("none", "lost", "", "1", "missed"),
    ]


def test_a_row_for_each_document_shows_the_whole_query(root):
    ids = [("p", "a"), ("q", "a"), ("q", "b")]
    first, second, third = views_of(
        root, {"scores": [1.0, 2.0, 3.0], "relevance": [1, 1, 0]}, "", ids
    )
    assert table(first) == [("1", "a", "1", "1", "matched")]
    assert table(second) == [("1", "b", "3", "0", None), ("2", "a", "2", "1", "matched")]
    assert second == third


def test_numbers_are_shown_at_their_own_precision(root):
    vector = np.zeros((1, 100))
    columns = {
        "one": {"pred": np.float32([1000.2]), "target": np.float32([1000.4])},
        "many": {"pred": vector, "target": vector + (np.arange(100) == 90) / 10},
        "loss": np.float32([0.1]),
        "spare": np.where(np.arange(99) == 80, np.nan, 0)[None],
    }
    _, (card,) = cards_of(root, columns)
    views = {view["head"]: table(view) for view in card["views"]}
    assert [row[1] for row in views["one"]] == ["1000.4", "1000.2", "-0.2"]
    assert views["many"][-1] == ("90", "0.1", "0", "-0.1", "false")
    assert [one["text"] for one in card["fields"]] == [
        "0.1",
        "[… 79 more …, 0, nan, 0, … 17 more …]",
    ]
