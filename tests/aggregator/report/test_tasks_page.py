"""The table of tasks, a running evaluation beside its baseline, links, damage and phone widths."""

import pytest

from aggregator import api
from aggregator.analysis.breakdown import Breakdown
from aggregator.analysis.table import build_table
from aggregator.files.table_formats import as_grid
from aggregator.report import server, task_table
from aggregator.report.offline import build_report
from aggregator.report.unfinished import latest_samples
from aggregator.settings import IN_THREADS, Settings
from aggregator.watch.estimates import Estimates
from tests.aggregator.report.test_states_page import LONG, page_of
from tests.aggregator.watch.test_live_feed import Served
from tests.support import evaluations
from tests.support.browser import open_evaluation
from tests.support.resuming import attempt_of, commit, join, run
from writer.storage.folder import Folder

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=90_000)
SIZE = 200
METRICS = [{LONG: "accuracy"}, "log_loss"]


def log(root, name, skill, size=SIZE, **options):
    columns = evaluations.classification(size, skill=skill)
    evaluations.log(root, columns, size, world_size=1, name=name, metrics=METRICS, **options)


def results_of(root):
    return api.run_once(Folder.at(root), Settings(predictions=False), IN_THREADS)


def printed(root, baseline=None):
    _, *rows = as_grid(build_table(results_of(root), (), baseline, Settings(), IN_THREADS))
    return [text for row in rows for text in row[2:]]


def estimate(served):
    (entry,) = (one for one in served.state.entries() if one.result_without_numbers)
    estimates = Estimates(Settings(), IN_THREADS, served.state.put_estimate)
    estimates.note_advance(entry.result_without_numbers)
    estimates.refresh_next()
    return served.state.entry(entry.summary.fields["key"]).summary.fields["estimate"]


def assert_fits(page):
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.slow
def test_a_link_comes_into_view_below_a_table_that_arrives_later(root):
    for number in range(6):
        for name in ("arc", "mmlu", "piqa"):
            log(root / f"run{number}", name, 1, size=20)
    (served := Served(root)).run(7)
    with page_of(served) as page:
        link = page.url.partition("#")[0] + "#key=run2%2Farc%2F0"
        for width in (1280, 390):
            page.goto("about:blank")
            page.set_viewport_size({"width": width, "height": 850})
            page.goto(link)
            page.wait_for_selector("#tasks td")
            page.wait_for_selector("#coverage")
            assert -1 < page.locator("#evaluation").bounding_box()["y"] <= 0.7 * 850


@pytest.mark.slow
def test_the_table_links_and_damage(root, monkeypatch):
    for name, skill in [("arc", 1), ("mmlu", 0.5)]:
        log(root / "base", name, skill)
        log(root / "tuned", name, 3 * skill if name == "arc" else skill)
    log(root / "smoke", "arc", 9, size=8)
    served, built = Served(root), []
    served.run(7)
    monkeypatch.setattr(
        server,
        "describe_table",
        lambda *given: built.append(1) or task_table.describe_table(*given),
    )
    with page_of(served) as page:
        cells = page.locator("#tasks td:not(:first-child)")
        expect(cells).to_have_text(printed(root))
        page.locator("#tasks").get_by_label("Baseline").select_option("base:0")
        expect(cells).to_have_text(printed(root, "base:0"))
        expect(page.locator("#tasks td button").nth(1)).to_be_in_viewport(ratio=1)
        assert "▲" in page.inner_text("#tasks .better >> nth=0")
        assert len(built) == 2
        log(root / "tuned", "arc", 4, step=1)
        served.run(7)
        expect(cells).to_have_text(printed(root, "base:0"))
        assert len(built) == 3

        (shard,) = (root / "base" / "arc").rglob("*.parquet")
        whole = shard.read_bytes()
        shard.write_bytes(whole[::-1])
        page.locator("#tasks td button").first.click()
        title = page.locator("#evaluation > h2")
        expect(title).to_contain_text("base / arc, step 0")
        expect(title).to_be_in_viewport()
        expect(page.locator("#evaluation [role=alert]")).to_contain_text("was altered")
        page.locator("#tasks").get_by_label("Baseline").select_option("tuned:0")
        expect(page.locator("#tasks")).to_contain_text("was altered")
        shard.write_bytes(whole)
        expect(page.locator("#tasks")).not_to_contain_text("was altered")
        expect(page.locator("#slices")).to_be_visible()
        expect(page.locator("#evaluation [role=alert]")).to_have_count(0)

        link = page.url
        page.goto("about:blank")
        page.goto(link)
        page.wait_for_selector("#tasks td")
        page.wait_for_selector("#coverage")
        expect(title).to_be_in_viewport()
        page.goto("about:blank")
        page.goto(f"{link}&a=base/arc/0&b=tuned/arc/0")
        expect(page.locator("#comparison .answer")).to_be_in_viewport()
        page.wait_for_selector("#coverage")
        assert_fits(page)

        report = root / "report.html"
        flags = {"report": "", "compare": ""}
        given = Settings(), IN_THREADS, Breakdown(), {}, flags
        report.write_text(build_report("suite", results_of(root), *given))
        page.goto("about:blank")
        page.set_content(report.read_text())
        expect(cells).to_have_text(printed(root))
        assert_fits(page)


@pytest.mark.slow
def test_a_running_evaluation_beside_its_baseline(root):
    def answer(writer, skill, batches=None):
        columns, logged = evaluations.classification(SIZE, skill=skill), []
        for ids in writer.remaining(range(SIZE), batch_size=2):
            writer.log(ids, **{name: values[ids] for name, values in columns.items()})
            if len(logged := logged + list(ids)) == 2 * (batches or 0):
                commit(writer)
                yield logged
                logged = []

    with join(root / "base", SIZE, metrics=METRICS) as writer:
        list(answer(writer, 0.5))
    served = Served(root)
    with join(root / "long", SIZE, metrics=METRICS) as writer:
        steps = answer(writer, 3, batches=15)
        logged = next(steps)
        served.run(7)
        estimate(served)
        shard = next(attempt_of(root / "base").glob("shards/*"))
        shard.rename(root / "aside")
        with page_of(served) as page:
            expect(page.locator("#evaluation [role=alert]")).to_contain_text("is missing")
            (root / "aside").rename(shard)
            expect(page.locator("#evaluation [role=alert]")).to_have_count(0)
            expect(page.locator("#running")).to_contain_text("20 batches, and these are 15")
            open_evaluation(page, "long")
            ids = page.locator("#latest .sample-id")
            expect(ids).to_have_text([str(one) for one in logged[:-7:-1]])
            logged += next(steps)
            served.run(7)
            expect(ids).to_have_text([str(one) for one in logged[:-7:-1]])
            estimate(served)
            page.locator("#running").get_by_label("Baseline").select_option("base:0")
            shown = page.locator("#evaluation .estimate")
            expect(shown.locator(".against")).to_contain_text("provisional B is better")
            expect(shown).to_contain_text("the same 60 samples")
            sides = (evaluations.classification(SIZE, skill=skill) for skill in (0.5, 3))
            right = [(one["logits"].argmax(1) == one["target"])[logged].mean() for one in sides]
            texts = shown.locator(".figures > :nth-child(2) > *").all_inner_texts()
            assert [float(text) for text in texts[1:3]] == pytest.approx(right, abs=1e-4)
            assert_fits(page)


def test_the_latest_samples_read_only_the_last_shards(root):
    run(root, batches=2)
    earlier = [*attempt_of(root).rglob("*.parquet")]
    logged = run(root, batches=2)
    (result,) = results_of(root)
    for shard in earlier:
        shard.write_bytes(b"")
    found = latest_samples(result, Settings(), IN_THREADS)
    assert [int(one["cards"][0]["id"]) for one in found["entries"]] == logged[:-7:-1]


def test_a_long_table_keeps_the_latest_steps_and_the_baseline():
    def summary(run, name, step):
        state = "waiting" if step == 99 else "complete"
        fields = {"run": run, "name": name, "step": step, "state": state}
        return {**fields, "key": f"{run} {name} {step}", "version": ""}

    steps = [("a", "test", 50), *((run, "val", step) for run in "ab" for step in range(100))]
    keys, left_out = task_table.choose_cells([summary(*one) for one in steps], "b:3")
    assert [*keys] == ["a test 50", "a val 50", "a val 98", "b val 3", "b val 98"]
    assert left_out.startswith("This has 4 of 200 rows")
    keys, left_out = task_table.choose_cells([summary(f"r{n}", "val", 0) for n in range(102)])
    assert len(keys) == 100
    assert "no room for 'r100'" in left_out


def test_a_slow_column_has_no_errors_until_a_baseline_is_chosen(root, monkeypatch):
    columns = evaluations.classification(20)
    evaluations.log(root / "a", columns, 20, world_size=1, name="en,de", metrics=["accuracy"])
    evaluations.log(root / "a", columns, 20, world_size=1, name="f", metrics=["f1_macro"])
    results, leading = results_of(root), {"en,de": "accuracy", "f": "f1_macro"}

    def errors_and_notes(baseline=None):
        found = task_table.describe_table(results, leading, baseline, Settings(), IN_THREADS)
        assert found["titles"] == ["en,de/accuracy", "f/f1_macro", "average"]
        return ["±" in one["text"] for one in found["rows"][0]["cells"]], " ".join(found["notes"])

    monkeypatch.setattr(task_table, "_SAMPLES_RESAMPLED", 0)
    errors, notes = errors_and_notes()
    assert errors == [True, False, False]
    assert "For f/f1_macro, the standard errors would be slow" in notes
    monkeypatch.setattr(task_table, "_SAMPLES_READ", 0)
    errors, notes = errors_and_notes()
    assert errors == [False] * 3
    assert "the check of its ids" in notes
    assert errors_and_notes("a")[0] == [True] * 3
    assert errors_and_notes("removed:0")[1].startswith("The baseline removed:0 is not here")


def test_a_mistyped_metric_is_named_before_the_end(root):
    run(root, batches=2, metrics="acuracy")
    (result,) = api.run_once(Folder.at(root), Settings(allow_partial=True), IN_THREADS)
    assert "'acuracy'" in result.error
    served = Served(root)
    served.run(7)
    assert "'acuracy'" in estimate(served)["note"]
