"""The page around the sections, in a real browser: runs, steps, links, progress and updates."""

import json
import re
import shlex
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from aggregator.report.page import render
from tests.support import evaluations
from tests.support.browser import chromium, open_evaluation, visiting
from tests.support.processes import cli, watching
from tests.support.proxy import proxying
from writer import Writer

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=90_000)
PHONE, DESKTOP = {"width": 390, "height": 800}, {"width": 1280, "height": 900}
LONG = "a-sweep-of-resnet50-on-imagenet-with-warmup-and-cosine-decay/trial-"


@pytest.fixture(scope="module")
def browser():
    with chromium() as found:
        yield found


def log_errors(root, error, **options):
    """Logs an evaluation whose `mae` is `error`."""
    columns = {"pred": np.full(4, error), "target": np.zeros(4)}
    evaluations.log(root, columns, 4, world_size=1, **options)


def data_of(report):
    return json.loads(re.search(r'id="data">(.*?)</script>', report.read_text())[1])


def sweep_like(real):
    """100 runs of 100 steps. Trial n is best at step 10 * n, and trial 42 is the best of all."""

    def summary(trial, step, **changes):
        mae = 1 + abs(trial - 42) / 100 + abs(step - 10 * trial) / 1000
        metrics = {"mae": mae, "odd": 1000 + trial / 10}
        fields = {"run": f"{LONG}{trial}", "step": step, "key": f"{trial}-{step}"}
        return {**real, **fields, "metrics": metrics, **changes}

    def rank(number, rows):
        fields = {"state": "running", "host": "h", "elapsed_seconds": 9, "expected": 1000}
        return {"rank": number, "rows": rows, **fields}

    nothing = {"metrics": {}, "samples": None, "error": "No marker."}
    progress = {"done": 320, "size": 4000, "samples_per_second": 35, "seconds_left": 600}
    ranks = [rank(number, rows) for number, rows in [(2, 50), (3, 80), (0, 90), (1, 100)]]
    return [
        *(summary(trial, step) for trial in range(100) for step in range(0, 1000, 10)),
        *(summary(trial, 1000, state="failed", **nothing) for trial in range(21)),
        summary(21, 1000, state="abandoned", quiet_seconds=86_400, **nothing),
        summary(22, 1000, state="waiting", progress=progress, ranks=ranks, **nothing),
        summary(23, 1000, state="partial", metrics={"mae": 0}, more_metrics=7),
        summary(24, 1000, state="superseded", metrics={"mae": 0}),
    ]


def test_a_sweep_in_a_report(root, browser):
    log_errors(root, 1.0)
    report = root / "report.html"
    assert cli("report", root, "-o", report).returncode == 0
    data = data_of(report)
    data["evaluations"] = sweep_like(data["evaluations"][0])
    data["leading"] = {"eval": "mae"}
    (details,) = data["details"].values()
    said = {"damage": "A shard is cut short.", "notes": {"mae": "Of four samples."}}
    data["details"] = {"42-420": {**details, **said}}
    report.write_text(render(data))
    with visiting(browser, report.as_uri(), viewport=DESKTOP) as page:
        rows, title = page.locator("#runs tbody tr"), page.locator("#evaluation > h2")

        def trials():
            keys = rows.evaluate_all("rows => rows.map(row => row.dataset.key)")
            return [int(key.removeprefix(LONG)) for key in keys]

        assert page.inner_text(".verdict") == f"Best mae: 1 at {LONG}42, step 420"
        assert page.inner_text("#evaluation [role=alert]") == "A shard is cut short."
        assert "mae: Of four samples." in page.locator("#evaluation .remark").all_inner_texts()
        assert (trials()[0], rows.count()) == (42, 100)
        cells = rows.first.locator("td").all_inner_texts()
        assert cells[2:] == ["1 step 420", "1.570 step 990", "complete", "1,004.2"]
        names = page.locator("#runs .run").all_inner_texts()
        assert (len(set(names)), max(map(len, names)) <= 30) == (100, True)
        assert names[0].endswith("trial-42")
        assert page.locator("#trends .main .curve").count() == 100
        assert page.locator("main *").count() < 3000

        page.locator("#runs th").get_by_text("Run").click()
        assert trials() == [*range(100)]
        page.get_by_label("Filter runs").fill("TRIAL-7")
        assert trials() == [7, *range(70, 80)]
        rows.nth(1).locator(".run button").press("Enter")
        expect(title).to_contain_text("trial-70 / eval, step 700")
        assert page.get_attribute("#trends .main .curve.open", "data-key") == f"{LONG}70"
        assert page.get_attribute("#runs [aria-current]", "data-key") == f"{LONG}70"
        page.get_by_label("step 710: 1.290").click()
        page.get_by_label("Step", exact=True).press("Home")
        expect(title).to_contain_text("step 0")
        page.go_back()
        expect(title).to_contain_text("step 710")
        page.reload()
        expect(title).to_contain_text("trial-70 / eval, step 710")
        assert trials() == [7, *range(70, 80)]
        assert "aggregator report " in page.inner_text(".command")

        plot = page.locator("#trends .main .plot")
        plot.click(position={"x": plot.bounding_box()["width"] - 1, "y": 1})
        expect(title).to_contain_text("trial-7 / eval, step 990")
        page.get_by_label("Filter runs").fill("")
        page.get_by_text("Higher is better").click()
        assert page.inner_text(".verdict").endswith("trial-99, step 0")
        page.get_by_label("Metric", exact=True).select_option("odd")
        assert "say whether higher or lower is better for odd" in page.inner_text("#runs")

        running = page.inner_text("#running")
        assert "320 of 4,000 samples (8%) · 35 a second · about 10 min left" in running
        assert page.locator("#running td:first-child").all_inner_texts() == [*"2301"]
        assert page.locator("#running td progress").first.evaluate("bar => bar.position") == 0.05
        assert page.locator("#stopped .entry").count() == 22
        assert "silent for 24 h 0 min" in page.inner_text("#stopped")

        page.set_viewport_size(PHONE)
        open_evaluation(page, f"{LONG}23", step=1000)
        assert "7 more metrics" in page.inner_text("#evaluation")
        latest = rows.first.locator(".latest").bounding_box()
        assert latest["x"] + latest["width"] <= 390 - 16
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        page.evaluate("location.hash = 'key=gone/eval/5&metric=lost&a=nowhere'")
        for stale in ("names gone/eval/5", "the metric lost", "names nowhere"):
            expect(page.locator("main")).to_contain_text(stale)


def test_a_report_gives_the_command_that_compares(root, tmp_path, browser):
    runs = ["it's $(here)", "two words"]
    for run, error in zip(runs, (1000.25, 1000.5), strict=True):
        log_errors(root / run, error)
    report = tmp_path / "report.html"
    assert cli("run", root, "--output", tmp_path / "out put").returncode == 0
    assert cli("report", root, "--results", tmp_path / "out put", "-o", report).returncode == 0
    with visiting(browser, report.as_uri(), viewport=PHONE) as page:
        for run in runs:
            page.get_by_label(f"Compare {run}").check()
        cells = page.locator(".sides tr", has_text="mae").locator("td").all_inner_texts()
        assert cells == ["mae", "1,000.25", "1,000.5", "+0.2500"]
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        command = shlex.split(page.inner_text(".sides .command"))
    assert [Path(path).parents[2].name for path in command[2:4]] == runs
    assert cli(*command[1:], cwd=tmp_path).returncode == 1
    assert (tmp_path / "comparison.html").exists()
    assert not [*root.rglob("metrics.json")]


def test_updates_move_nothing_and_an_outage_is_said(root, tmp_path, browser):
    for trial in range(14):
        log_errors(root / f"trial-{trial}", 2.0 + trial)
    with (
        watching(root, "--port", "0") as daemon,
        proxying(daemon.address, "/behind/a/proxy") as proxy,
        visiting(browser, proxy.address, expected="502", viewport=DESKTOP) as page,
    ):
        title, box = page.locator("#evaluation > h2"), page.locator("#runs .scroll")
        expect(page.locator("#runs .state.complete")).to_have_count(14)
        page.evaluate("location.hash = ''")  # the default, now that every run is scored
        page.wait_for_url(re.compile("key=trial-0"))
        page.wait_for_selector("#coverage")
        page.get_by_label("Filter runs").press_sequentially("tri")
        box.evaluate("box => { box.scrollTop = 60; scrollTo(0, 120) }")
        top = box.bounding_box()["y"]

        log_errors(root / "trial-0", 0.5, step=1)
        with Writer(root / "trial-1", size=8, step=1) as writer:
            writer.log(range(4), pred=np.ones(4), target=np.zeros(4))
            expect(page.locator("#running")).to_contain_text("4 of 8 samples (50%)")
            expect(page.locator(".newer")).to_contain_text("Open step 1")
            page.keyboard.type("al")
            assert page.get_by_label("Filter runs").input_value() == "trial"
            assert box.evaluate("box => box.scrollTop") == 60
            assert box.bounding_box()["y"] == pytest.approx(top, abs=1)
            expect(title).to_contain_text("trial-0 / eval, step 0")
            writer.log(range(4, 8), pred=np.ones(4), target=np.zeros(4))

        (root / "trial-0/eval/0").rename(tmp_path / "wiped")
        rerun = evaluations.classification(40)
        evaluations.log(root / "trial-0", rerun, 40, world_size=1)
        expect(page.locator("#coverage")).to_contain_text("40 rows were logged")
        page.evaluate("location.hash += '&samples=by%3Dsite%26value%3Dsouth'")
        panel = page.locator("#samples-panel")
        expect(panel.locator(".sample")).to_have_count([*rerun["site"]].count("south"))
        page.keyboard.press("Escape")
        expect(panel).to_be_hidden()
        page.go_back()
        expect(panel).to_be_visible()
        panel.get_by_role("button", name="Close", exact=True).click()

        page.set_viewport_size(PHONE)
        for trial in (2, 3):
            page.get_by_label(f"Compare trial-{trial}").check()
        expect(page.locator("#comparison")).to_contain_text("mae")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390

        warning = page.locator("#warning")
        proxy.is_down = True
        expect(warning).to_contain_text(
            re.compile(r"status 502\. The last update was at .*\d:\d\d")
        )
        assert "not updating" in page.inner_text("header")
        proxy.is_down = False
        expect(warning).to_be_hidden()
        daemon.send_signal(signal.SIGSTOP)
        try:
            expect(warning).to_contain_text("does not answer")
        finally:
            daemon.send_signal(signal.SIGCONT)
        expect(warning).to_be_hidden()


def test_fractions_in_names_and_values_read_right(root, browser):
    errors = {"lr-0.003": 0.99996, "lr-0.01": 2e-6, "lr-0.1": 3e-7, "lr-0.25": 0.5, "lr-0.3": 1.0}
    for run, error in errors.items():
        log_errors(root / run, error, metrics="mae")
    assert cli("report", root, "-o", root / "report.html").returncode == 0
    with visiting(browser, (root / "report.html").as_uri()) as page:
        page.locator("#runs th").get_by_text("Run").click()
        page.locator("#runs th[aria-sort]", has_text="Run").wait_for()
        assert page.locator("#runs .run").all_inner_texts() == [*errors]
        best = page.locator("#runs .best b").all_inner_texts()
        assert best == ["0.99996", "2.000e-6", "3.000e-7", "0.5000", "1"]
        open_evaluation(page, "lr-0.003")
        assert page.inner_text(".tile b") == "0.99996"


def log_guesses(root, *probs, first=0, **options):
    for step, one in enumerate(probs, first):
        columns = {"probs": np.array(one), "target": np.array([0, 1, 1, 0]), "x": np.ones(4)}
        evaluations.log(root, columns, 4, world_size=1, step=step, **options)


@contextmanager
def both_pages(browser, root):
    """Opens the report, and the live page beside it."""
    report = root.parent / "report.html"
    assert cli("report", root, "-o", report).returncode == 0
    with (
        watching(root, "--port", "0") as daemon,
        visiting(browser, report.as_uri(), viewport=DESKTOP) as offline,
        visiting(browser, daemon.address, viewport=DESKTOP) as live,
    ):
        yield offline, live


def test_the_pages_lead_with_the_first_usual_metric_that_changes(root, browser):
    log_guesses(root, *([doubt, 1 - doubt, 1 - doubt, doubt] for doubt in (0.4, 0.1, 0.3)))
    with both_pages(browser, root) as pages:
        for page in pages:
            expect(page.locator("#runs .verdict")).to_have_text("Best log_loss: 0.1054 at step 1")
            expect(page.locator(".chip", has_text="★")).to_have_text("1 ★0.1054")
            open_evaluation(page, "evals", step=1)
            page.wait_for_selector("#coverage")


def test_a_named_metric_leads_though_many_are_listed_before_it(root):
    spreads = {f"spread {number}": "std:x" for number in range(50)}
    columns = {"x": np.arange(4.0), "loss": np.ones(4)}
    evaluations.log(root, columns, 4, world_size=1, metrics=[spreads, "mean:loss"])
    report = root / "report.html"
    assert cli("report", root, "-o", report).returncode == 0
    data = data_of(report)
    (shown,) = (one["metrics"] for one in data["evaluations"])
    assert (data["leading"], shown["mean:loss"], len(shown)) == ({"eval": "mean:loss"}, 1, 40)


def test_values_of_different_recipes_are_not_joined_ranked_or_subtracted(root, browser):
    probs, loose = [0.2, 0.9, 0.45, 0.6], {"hits": "accuracy(threshold=0.3)"}
    log_guesses(root / "a", [0, 1, 1, 0], probs, metrics=[loose, {"x": "mean:x"}])
    log_guesses(
        root / "a", [1, 0, 1, 1], probs, first=2, metrics={"hits": "accuracy", "x": "mean:x"}
    )
    log_guesses(root / "b", probs, metrics=[loose, {"x": "mean:x"}])
    with both_pages(browser, root) as pages:
        for page in pages:
            expect(page.locator("#runs .verdict")).to_have_text(
                [
                    "Best hits by recipe 2: 0.5000 at a, step 3",
                    "Best hits by recipe 1: 0.7500 at b, step 0",
                ]
            )
            said = page.inner_text("#runs .recipes")
            assert said.startswith("hits: not computed in the same way everywhere.")
            assert "threshold=0.3 (a, 2 steps from 0 to 1; b, step 0). Recipe 2 has" in said
            assert page.locator("#runs .run").all_inner_texts() == ["a", "b"]
            for metric, strokes in (("hits", "MLML"), ("x", "MLLL")):
                curve = page.locator(f"#trends [data-key={metric}] .curve[data-key=a]")
                assert re.sub("[^ML]", "", curve.get_attribute("d")) == strokes
            for run in "ab":
                page.get_by_label(f"Compare {run}").check()
        hits, x = pages[0].locator(".sides td:last-child").all_inner_texts()
        assert hits.startswith("Different recipes: A has metric=accuracy, and B has metric=")
        assert x.strip() == "0"
        expect(pages[1].locator(".findings")).to_contain_text("so it has no difference")
        assert "hits\n0.5000\n0.7500\nnone\n" in pages[1].inner_text("#differences")


def test_a_rerun_is_not_spliced_with_the_run_before_it(root, browser):
    def train(launch, errors):
        for step, error in enumerate(errors):
            log_errors(root, error, step=step, attempt=launch, metrics="mae")

    def check(page, chips, best):
        expect(page.locator("#evaluation .chip")).to_have_text(chips)
        expect(page.locator("#runs .verdict")).to_have_text(f"Best mae: {best}")
        expect(page.locator("#trends .main .dot")).to_have_count(len(chips))

    train("first", [5.0, 4.0, 3.0, 2.0, 1.0])
    with watching(root, "--port", "0") as daemon, visiting(browser, daemon.address) as live:
        expect(live.locator("#runs .verdict")).to_have_text("Best mae: 1 at step 4")
        open_evaluation(live, "evals", step=0)
        check(live, ["05", "14", "23", "32", "4 ★1"], "1 at step 4")
        train("second", [9.0, 8.0])
        check(live, ["09", "1 ★8"], "8 at step 1")
    report = root / "report.html"
    assert cli("report", root, "-o", report).returncode == 0
    with visiting(browser, report.as_uri()) as page:
        check(page, ["09", "1 ★8"], "8 at step 1")
        assert "launch" in page.inner_text("#coverage")
