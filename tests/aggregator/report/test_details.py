"""Slices, charts and damage: what `describe` gives, and how a browser shows it."""

import numpy as np
import pytest

from aggregator.analysis.breakdown import Breakdown
from aggregator.analysis.intervals import Bootstrap
from aggregator.planning.config import load_config
from aggregator.report.details import describe
from aggregator.settings import IN_THREADS, Settings
from tests.support import evaluations
from tests.support.browser import chromium, drawn_charts, visiting
from tests.support.jobs import evaluate, only_result
from tests.support.processes import cli, watching

NAMES = np.array([f"Adenocarcinoma of the lung, {kind}" for kind in ("acinar", "solid", "mixed")])
LONG_ID = 1234567890123456789


def details_of(result, *breakdown):
    return describe(result, Settings(), IN_THREADS, Breakdown(*breakdown))[0]


def small_result(root, metrics="accuracy"):
    return evaluate(root, evaluations.classification(60, 3), metrics)


@pytest.mark.slow
def test_slices_have_the_intervals_of_ci_where_they_are_quick(root):
    result = small_result(root, "accuracy,auroc")
    details = details_of(result)
    (suggested,) = details["slices"]
    alone = small_result(root / "alone")
    asked = Breakdown(["site"], Bootstrap(200)).of(alone, Settings(), IN_THREADS)
    assert (suggested["column"], suggested["resamples"], details["damage"]) == ("site", 200, None)
    assert [one["intervals"] for one in suggested["slices"]] == [
        one["intervals"] for one in asked.slices["site"]
    ]


@pytest.mark.slow
def test_many_slices_are_not_resampled_without_ci(root):
    rows = np.arange(1000)
    result = evaluate(root, {"pred": rows % 2, "target": rows % 3, "doc": rows // 10}, "accuracy")
    assert details_of(result)["slices"] == []
    (asked,) = details_of(result, ["doc"])["slices"]
    assert [one["intervals"] for one in asked["slices"]] == [{}] * 100


def test_two_classes_with_one_name_stay_apart(root, tmp_path):
    (tmp_path / "names.toml").write_text('class_names = { 0 = "1" }')
    result = evaluate(root, {"pred": np.array([0, 1, 1]), "target": np.array([0, 0, 1])})
    settings = Settings(config=load_config(tmp_path / "names.toml"))
    matrix = describe(result, settings, IN_THREADS, Breakdown())[0]["pictures"][0]
    assert matrix["order"] == ["1 (label 0)", "1 (label 1)"]


@pytest.mark.parametrize("harm", [lambda shard: shard.unlink(), lambda s: s.write_bytes(b"PAR1")])
def test_a_harmed_shard_is_damage(root, harm):
    result = small_result(root)
    (shard,) = (one for one in root.rglob("*.parquet") if one.name != "predictions.parquet")
    harm(shard)
    details = details_of(result)
    assert "damaged or missing" in details["damage"]
    assert shard.name in details["damage"]


@pytest.mark.slow
def test_cleaned_samples_are_not_damage(root):
    before = small_result(root, "std:age")  # it has no direction, so no step is kept as the best
    assert cli("clean", root, "--keep-last", "0").returncode == 0
    for result in (before, only_result(root, "accuracy")):
        details = details_of(result)
        assert details["damage"] is None
        assert "`aggregator clean` has removed" in details["notes"]["cleaned"]


def test_an_error_in_one_part_leaves_the_others(root, monkeypatch):
    monkeypatch.setattr("aggregator.report.details.charts_of", lambda rescorer: 1 / 0)
    details = details_of(evaluate(root, evaluations.regression(20)))
    assert details["damage"].startswith("The charts could not be shown: ZeroDivisionError")
    assert details["worst"][0]["entries"]


def log_sites(root):
    """Of 30 sites the 24th is bad, and the last is small and has no weight."""
    rows = np.arange(30 * 40 - 35)
    site, target = rows // 40, rows % 3
    is_wrong = np.where(site == 23, rows % 4 > 0, rows % 10 == 0)
    columns = {
        "pred": NAMES[(target + is_wrong) % 3],
        "target": NAMES[target],
        "site": LONG_ID + site,
        "weight": np.where(site == 29, 0, 0.25),
    }
    columns["pred"][1] = NAMES[0]  # the only one of its cell
    evaluations.log(root, columns, len(rows), task="classification", metrics="accuracy")


@pytest.mark.slow
def test_slices_and_charts_in_a_browser(root):
    log_sites(root)
    with (
        watching(root, "--port", "0") as daemon,
        chromium() as browser,
        visiting(browser, daemon.address) as page,
    ):
        rows, matrix = page.locator("#slices .opens"), page.locator("[data-kind=confusion]")
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 800})
            drawn_charts(page)
            page.wait_for_function(f"document.documentElement.scrollWidth <= {width}")
            assert rows.first.inner_text().split()[:3] == [f"{LONG_ID + 23}worse", "40", "0.2500"]
            span, overall = (rows.first.locator(n).bounding_box() for n in (".span", ".reference"))
            assert 0 < span["x"] < span["x"] + span["width"] < overall["x"] < width
        assert (rows.count(), page.locator("#slices .worse.opens").count()) == (30, 1)
        assert rows.last.inner_text().split()[:3] == [f"{LONG_ID + 29}small", "5", "null"]
        assert str(LONG_ID + 29) in page.inner_text("#slices .notes")
        assert "200 resamples" in page.inner_text("#slices")

        assert "0.25" in matrix.locator(".role-mark text").all_text_contents()
        for chart in (matrix, page.locator("[data-kind=classes]")):
            labels = chart.locator(".role-axis-label text").all_text_contents()
            assert {"acinar", "solid", "mixed"} <= {a.split("…")[-1].split()[-1] for a in labels}
        ranks = sorted(only_result(root).health["ranks"], key=lambda one: -one["wall_seconds"])
        listed = page.locator("#health td:first-child").all_inner_texts()
        assert listed == [str(one["rank"]) for one in ranks]

        page.click("#slice-direction")
        rows.first.filter(has_not_text=str(LONG_ID + 23)).wait_for()

        def opened(act):
            with page.expect_response(lambda reply: "/samples?" in reply.url) as caught:
                act()
            found = [int(one["cards"][0]["id"]) for one in caught.value.json()["entries"]]
            page.go_back()
            return found

        bad = rows.filter(has_text=str(LONG_ID + 23)).locator("button")
        assert {one // 40 for one in opened(lambda: bad.press("Enter"))} == {23}
        assert opened(matrix.locator(".role-mark text", has_text="0.25").click) == [1]
        largest = page.locator(".confusions button").first
        target = NAMES.tolist().index(largest.inner_text().split(" → ")[0])
        assert {one % 3 for one in opened(lambda: largest.press("Enter"))} == {target}


@pytest.mark.slow
def test_slices_are_judged_only_against_a_value_that_is_their_average(root):
    rows = np.arange(300)
    target, is_right = rows // 100, rows % 10 < np.where(rows < 100, 3, 8)
    columns = {"pred": (target + ~is_right) % 3, "target": target, "kind": NAMES[target]}
    metrics = "accuracy,f1_macro,sum:correct"
    evaluations.log(root, {**columns, "correct": 1.0 * is_right}, 300, metrics=metrics)
    assert cli("report", root, "-o", root / "report.html").returncode == 0
    with chromium() as browser, visiting(browser, (root / "report.html").as_uri()) as page:
        tags = page.locator("#slices .tag")
        drawn_charts(page)
        assert tags.all_text_contents() == ["worse", "better", "better"]
        for metric, why, lines in (("f1_macro", "on one side", 3), ("sum:correct", "A total", 0)):
            page.select_option("#slice-metric", metric)
            page.locator("#slices", has_text=why).wait_for()
            assert (tags.count(), page.locator("#slices .reference").count()) == (0, lines)
