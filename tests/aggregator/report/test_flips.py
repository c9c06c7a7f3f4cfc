"""What changed between two checkpoints, and lists of samples, in files and on the live page."""

import json
import shlex

import numpy as np
import pytest

from aggregator.analysis.compare import compare
from aggregator.analysis.intervals import Bootstrap
from aggregator.report.answers import Latest
from aggregator.report.comparison import ComparisonView
from aggregator.settings import IN_THREADS, Settings
from tests.support import evaluations
from tests.support.boxes import G, found
from tests.support.browser import chromium, drawn_charts, open_evaluation, visiting
from tests.support.jobs import evaluate, only_result
from tests.support.processes import cli, watching

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=90_000)
ROWS = np.arange(200)
FIXED, BROKEN = [*range(72)], [*range(184, 200)]
PROMPT = " ".join(f"word{number}" for number in range(240))
NAMES = np.array(["constructor", "__proto__", "قطة", "كلب"])


@pytest.fixture(scope="module")
def browser():
    with chromium() as one:
        yield one


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """B gains 72, and loses 16 that are all in law. Its `loss` is higher on the first three."""
    root = tmp_path_factory.mktemp("flips") / "evals"
    for run, wrong in (("a", FIXED), ("b", BROKEN)):
        columns = {
            "pred": NAMES[(ROWS + np.isin(ROWS, wrong)) % 4],
            "target": NAMES[ROWS % 4],
            "loss": 1.0 + (run == "b") * (ROWS < 3),
            "prompt": [PROMPT] * 200,
            "subject": np.where(ROWS >= 150, "law", np.where(ROWS % 2, "math", "constructor")),
            **dict.fromkeys(("fold", "shots", "site"), ROWS % 2),
        }
        options = {"task": "classification", "metrics": "accuracy,mean:loss", "world_size": 1}
        evaluations.log(root / run, columns, 200, name="constructor", **options)
    return root


def ids(page, within):
    return [int(one) for one in page.locator(f"{within} .sample-id").all_inner_texts()]


def every_id(page, within, total):
    seen = []
    for start in range(0, total, 20):
        if start:
            page.locator(within).get_by_role("button", name="Next").first.press("Enter")
        place = f"{start + 1} to {min(start + 20, total)} of {total}"
        expect(page.locator(f"{within} .listing .pager > span").first).to_have_text(place)
        seen += ids(page, within)
    return seen


def fits(page):
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_function(f"document.documentElement.scrollWidth <= {width}")


def check_comparison(page, answer):
    expect(page.locator(".answer")).to_have_text(answer)
    assert answer.startswith("B is better by accuracy")
    assert page.locator(".count").all_inner_texts() == ["72 fixed", "16 broken"]
    law = page.locator("[data-by=subject] tr", has_text="law")
    assert law.locator("td").all_inner_texts() == ["law", "50", "0", "16"]
    assert "no room for slices by" in page.inner_text("#comparison")
    assert every_id(page, "#flips", 16)[::2] == BROKEN
    page.click(".count.fixed")
    assert every_id(page, "#flips", 72) == [one for one in FIXED for _ in "ab"]
    page.locator("[data-by=subject] tr", has_text="math").locator(".fixed").click()
    assert every_id(page, "#flips", 36)[::2] == FIXED[1::2]
    fits(page)

    page.locator("#flips .sample").nth(1).get_by_text("more characters").click()
    dialog = page.locator("dialog.enlarged")
    assert (dialog.locator(".side").inner_text(), PROMPT in dialog.inner_text()) == ("B", True)
    page.keyboard.press("Escape")
    page.get_by_text("Show all slices").click()
    page.get_by_label("Compare by").select_option("mean:loss")
    expect(page.locator(".answer")).to_contain_text("not told apart by mean:loss")
    page.click(".count.broken")
    assert every_id(page, "#flips", 3)[::2] == [0, 1, 2]


def test_the_file_and_the_live_page_reach_every_flip(runs, browser, tmp_path):
    file = tmp_path / "both.html"
    answer = json.loads(cli("compare", runs / "a", runs / "b", "--json", "-o", file).stdout)[
        "answer"
    ]
    with visiting(browser, file.as_uri()) as page:
        check_comparison(page, answer)
    with watching(runs, "--port", "0") as daemon, visiting(browser, daemon.address) as page:
        for run in "ab":
            page.get_by_label(f"Compare {run}").check()
        check_comparison(page, answer)

        open_evaluation(page, "b", "constructor")
        seen = every_id(page, "#worst", 200)
        assert (seen[:16], sorted(seen)) == (BROKEN, [*ROWS])
        page.get_by_label("Metric", exact=True).select_option("mean:loss")
        expect(page.locator("#worst .sample-value").first).to_have_text("mean:loss 2")
        page.locator("#slices .opens", has_text="math").click()
        assert every_id(page, "#samples-panel", 75) == [*range(1, 150, 2)]


def test_a_report_says_what_it_leaves_out(runs, browser, tmp_path):
    (tmp_path / "my names.toml").touch()
    flags = ["--config", "my names.toml", "--seed", "3"]
    assert cli("report", runs, *flags, cwd=tmp_path).returncode == 0
    with visiting(browser, (tmp_path / "report.html").as_uri()) as page:
        open_evaluation(page, "a", "constructor")
        assert {"confusion", "classes"} <= drawn_charts(page)
        assert page.locator("[data-kind=classes] .mark-rect.role-mark > *").count() == 4
        target, pred = page.locator(".confusions li", has_text="قطة → كلب").locator("bdi").all()
        assert target.bounding_box()["x"] < pred.bounding_box()["x"]
        assert "no room for slices by site" in page.inner_text("#slices")
        assert "This file leaves out 180 of the 200" in page.inner_text("#worst")
        page.get_by_label("Metric", exact=True).select_option("mean:loss")
        expect(page.locator("#worst .sample-value").first).to_have_text("mean:loss 1")
        for run in "ab":
            page.get_by_label(f"Compare {run}").check()
        assert (
            page.locator(".sides tr", has_text="accuracy").locator("td").last.inner_text()
            == "+0.2800"
        )
        command = shlex.split(page.inner_text(".sides .command"))
        assert command[4:-2] == ["--config", str(tmp_path / "my names.toml"), "--seed", "3"]
        fits(page)


def view_of(a, b):
    return ComparisonView(compare(a, b, Settings(), IN_THREADS, Bootstrap(5), 0), Bootstrap(5), ())


def test_a_full_file_counts_the_flips_that_it_lacks(runs, browser, tmp_path, monkeypatch):
    monkeypatch.setattr("aggregator.report.comparison._MOST_BYTES", 200_000)
    cli("compare", runs / "a", runs / "b", "--by", "subject", "-o", tmp_path / "both.html")
    with visiting(browser, (tmp_path / "both.html").as_uri()) as page:
        assert "A is better" in page.locator("[data-by] tr", has_text="law").inner_text()
        assert every_id(page, "#flips", 16)[::2] == BROKEN
        page.click(".count.fixed")
        said = page.inner_text("#flips .remark")
        page.get_by_role("button", name="Last").first.click()
        assert f"leaves out {71 - ids(page, '#flips')[-1]} of the 72" in said
        fits(page)


def test_only_the_latest_rows_are_kept():
    latest, built = Latest(), []
    for key in "aabba":
        assert latest.get(key, lambda key=key: built.append(key) or key) == key
    assert built == ["a", "b", "a"]


def test_a_bad_query_is_explained(runs):
    view = view_of(*(only_result(runs / run) for run in "ab"))
    with pytest.raises(ValueError, match="Give kind=fixed or kind=broken"):
        view.listing({"kind": "a", "metric": "accuracy"})
    with pytest.raises(ValueError, match="'subject' has no slice 'art'"):
        view.listing({"kind": "fixed", "metric": "accuracy", "by": "subject", "value": "art"})


def test_images_are_fixed_and_broken_by_their_own_ap(root):
    target = [{"boxes": [G], "labels": [0]}] * 3
    a, b = (
        evaluate(root / run, {"pred": pred, "target": target})
        for run, pred in (
            ("a", [found(), found(G), found(G)]),
            ("b", [found(G), found(G), found()]),
        )
    )
    view = view_of(a, b)
    key = view.describe()["contests"][0]["key"]
    pages = [view.listing({"metric": key, "kind": kind}).page() for kind in ("fixed", "broken")]
    assert [[one["cards"][0]["id"] for one in page["entries"]] for page in pages] == [["0"], ["2"]]


def test_empty_images_and_whole_texts_are_within_reach(root, browser):
    pred = [found(), found(G, G, scores=[0.01] * 2), found(G)]
    target = [{"boxes": boxes, "labels": [0] * len(boxes)} for boxes in ([G], [], [])]
    evaluations.log(root, {"pred": pred, "target": target}, 3, world_size=1, name="boxes")
    texts = {"pred": [f"{PROMPT} yes"], "target": [f"{PROMPT} no"]}
    evaluations.log(root, texts, 1, world_size=1, name="text", metrics="exact_match")
    assert cli("report", root, "-o", root / "report.html").returncode == 0
    with visiting(browser, (root / "report.html").as_uri()) as page:
        open_evaluation(page, "evals", "boxes")
        assert ids(page, "#worst") == [0]
        page.get_by_text("Show the 2 with no coco_ap").click()
        assert ids(page, "#worst") == [2, 1]
        fits(page)
        open_evaluation(page, "evals", "text")
        assert "… 235 more …" in page.inner_text("#worst .words")
        page.click("#worst .sample-id")
        assert page.inner_text("dialog.enlarged .words") == texts["pred"][0]
