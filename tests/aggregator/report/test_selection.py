"""The samples behind each confusion cell and slice, asked for as the page asks."""

import json
import urllib.error
import urllib.request

import numpy as np
import pytest

from aggregator.analysis.breakdown import Breakdown
from aggregator.report.details import describe
from aggregator.report.selection import selected_samples
from aggregator.settings import IN_THREADS, Settings
from tests.support import evaluations
from tests.support.browser import chromium, visiting
from tests.support.jobs import evaluate
from tests.support.processes import eventually, watching


def ask(result, **query):
    return selected_samples(result, Settings(), IN_THREADS, query).page()


def ids(found):
    return [int(one["cards"][0]["id"]) for one in found["entries"]]


def details_of(result, *by):
    return describe(result, Settings(), IN_THREADS, Breakdown(by, None))[0]


def cells_of(result):
    """Each cell's count in the matrix and its samples, under its head, target and prediction."""
    charts = [one for one in details_of(result)["pictures"] if one["kind"] == "confusion"]
    return {
        tuple(row["cell"].values()): (row["count"], sorted(ids(ask(result, **row["cell"]))))
        for chart in charts
        for row in chart["rows"]
    }


def test_cells_of_several_heads_with_names_and_ignored_labels(root):
    columns = {
        "kind": {"pred": ["1", "", "cat", "cat"], "target": ["1", "cat", "cat", "cat"]},
        "size": {"logits": np.eye(3)[[0, 0, 2, 0]], "target": np.array([0, -100, 1, 0])},
    }
    assert cells_of(evaluate(root, columns, world_size=3, task="classification")) == {
        ("kind", "1", "1"): (1, [0]),
        ("kind", "cat", ""): (1, [1]),
        ("kind", "cat", "cat"): (2, [2, 3]),
        ("size", "0", "0"): (2, [0, 3]),
        ("size", "1", "2"): (1, [2]),
    }


def test_a_weighted_cell_has_the_samples_that_count_worst_first(root):
    columns = {"probs": np.array([0.6, 0.9, 0.8, 0.1]), "target": np.zeros(4, int)}
    result = evaluate(root, {**columns, "weight": np.array([0.25, 0.5, 0, 1])})
    assert cells_of(result) == {("", "0", "1"): (0.75, [0, 1]), ("", "0", "0"): (1, [3])}
    found = ask(result, target="0", pred="1")
    assert (found["title"], ids(found)) == ("Target 0, predicted 1", [1, 0])
    assert found["note"].startswith("2 samples match. Their weight is 0.75 in all. The highest")
    assert ask(result, target="1", pred="1")["note"].startswith("0 samples match.")


def test_a_cell_of_tokens_has_the_samples_with_such_a_token(root):
    columns = {"pred": [[1, 1, 0], [1], [1, 1]], "target": [[0, 0, 0], [-100], [0, 1]]}
    result = evaluate(root, columns, task="tokens")
    expected = {("", "0", "0"): (1, [0]), ("", "0", "1"): (3, [0, 2]), ("", "1", "1"): (1, [2])}
    assert cells_of(result) == expected
    assert "2 samples match. They have 3 such tokens." in ask(result, target="0", pred="1")["note"]


def test_a_cell_and_a_slice_follow_the_metric(root):
    columns = {"probs": np.array([0.6, 0.9, 0.8]), "target": np.zeros(3, int), "site": ["a"] * 3}
    result = evaluate(root, {**columns, "loss": np.array([3.0, 1, 2])}, "accuracy,mean:loss")
    for query in ({}, {"target": "0", "pred": "1"}, {"by": "site", "value": "a"}):
        assert ids(ask(result, **query, metric="accuracy")) == [1, 2, 0]
        assert ids(ask(result, **query, metric="mean:loss")) == [0, 2, 1]


def test_every_slice_has_a_text_that_finds_it(root):
    columns = {
        "loss": np.array([1.0, 2.0, 3.0, 4.0]),
        "user": np.array([0, 1, 0, 1]) + 9_000_000_000_000_000_000,
        "site": ["null", None, "", None],
        "night": np.array([True, False, False, False]),
        "dose": np.array([0.7, 0.7, np.nan, 0.1], np.float32),
    }
    result = evaluate(root, columns, "mean:loss")
    slices = details_of(result, "user", "site", "night", "dose", "loss:2.5")["slices"]
    assert {
        by: {one["text"]: ids(ask(result, by=by, value=one["text"])) for one in found}
        for by, found in ((column["column"], column["slices"]) for column in slices)
    } == {
        "user": {"9000000000000000000": [2, 0], "9000000000000000001": [3, 1]},
        "site": {"": [2], "null": [0], "(null)": [3, 1]},
        "night": {"false": [3, 2, 1], "true": [0]},
        "dose": {"0.1": [3], "0.7": [1, 0], "null": [2]},
        "loss:2.5": {"[-inf, 2.5)": [1, 0], "[2.5, inf)": [3, 2]},
    }


def test_a_slice_counts_all_its_samples_and_lists_those_without_a_value_apart(root):
    rewards = np.where(np.arange(60) == 0, np.nan, 60 - np.arange(60))
    result = evaluate(root, {"reward": rewards, "easy": np.arange(60) < 3}, "nanmean:reward")
    few, many = (ask(result, by="easy", value=value) for value in ("true", "false"))
    assert (ids(few), ids(many)) == ([2, 1], list(range(59, 39, -1)))
    assert ids(few["valueless"]) == [0]
    assert many["note"].startswith("57 samples match.")


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"pred": "0"}, "Ask for a confusion cell .* The query has 'pred'"),
        ({"by": "site", "target": "0"}, "The query has 'by', 'target'"),
        ({"by": "sit", "value": "x"}, "Cannot slice by 'sit'"),
        ({"by": "site", "value": "east"}, "no slice 'east'. Its values are 'north'"),
        ({"head": "age", "target": "0", "pred": "0"}, "head 'age' has no confusion matrix"),
        ({"target": "0", "pred": "9" * 30}, "There is no label '9+'. The labels are '0'"),
    ],
)
def test_a_bad_query_is_explained(root, query, message):
    with pytest.raises(ValueError, match=message):
        ask(evaluate(root, evaluations.classification(20), "accuracy"), **query)


@pytest.mark.slow
def test_the_live_page_serves_a_slice_and_flips_the_worst(root):
    evaluations.log(root, {"stars": np.arange(30.0), "site": ["a", "b"] * 15}, 30)
    with watching(root, "--port", "0") as daemon, chromium() as browser:

        def get(path):
            with urllib.request.urlopen(f"{daemon.address}api/evaluations{path}") as reply:
                return json.load(reply)

        (one,) = eventually(lambda: [one for one in get("") if one["state"] == "complete"])
        assert get(f"/{one['key']}/samples?by=site&value=a")["matching"] == 15
        with pytest.raises(urllib.error.HTTPError) as refusal:
            get(f"/{one['key']}/samples?by=site")
        with refusal.value as reply:
            assert (reply.code, reply.read()[:24]) == (400, b"Ask for a confusion cell")

        with visiting(browser, daemon.address) as page:

            def shown():
                return page.inner_text("#worst h2"), page.inner_text("#worst .sample-id")

            assert shown() == ("Highest samples", "29")
            assert "Nothing says whether a higher mean:stars" in page.inner_text("#worst")
            page.press("#worst-flip", "Enter")
            page.wait_for_selector("#worst-flip:text('Show the highest')")
            assert shown() == ("Worst samples", "0")
            page.evaluate("location.hash += '&samples=by%3Dsite%26value%3Db'")
            assert page.inner_text("#samples-panel .sample-id") == "1"
            page.go_back()
            page.wait_for_selector("#samples-panel", state="hidden")
            page.set_viewport_size({"width": 390, "height": 800})
            eventually(lambda: page.evaluate("document.documentElement.scrollWidth") <= 390)
            page.keyboard.press("Enter")  # the focus has stayed on the button
            page.wait_for_selector("#worst-flip:text('Show the lowest')")
            assert shown() == ("Worst samples", "29")
