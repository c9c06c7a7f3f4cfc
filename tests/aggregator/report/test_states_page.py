"""Unfinished evaluations, estimates and sample counts on the live page, in a real browser."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from aggregator.analysis.breakdown import Breakdown
from aggregator.report.server import serving
from aggregator.settings import Settings
from aggregator.spilling.memory import Memory
from tests.aggregator.watch.test_live_feed import Served
from tests.support import evaluations
from tests.support.browser import chromium, open_evaluation, visiting
from tests.support.open_ranks import open_ranks
from tests.support.resuming import join, run

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=90_000)
LONG = "accuracy_of_the_held_out_clinical_notes_after_removing_all_the_protected_identifiers"


@contextmanager
def page_of(served):
    where = ("127.0.0.1", 0, Settings(), Breakdown(), lambda: None, Memory())
    with (
        chromium() as browser,
        serving(served.state, *where) as address,
        visiting(browser, address) as page,
    ):
        yield page


def test_smoke_tests_stopped_jobs_and_estimates(root):
    def log(name, step, size, skill):
        columns = evaluations.classification(size, skill=skill)
        metrics = [{LONG: "accuracy"}, "log_loss", "confusion_matrix"]
        evaluations.log(root / name, columns, size, world_size=1, step=step, metrics=metrics)

    for step, (size, skill) in enumerate([(300, 1), (300, 2), (8, 50), (300, np.nan)]):
        log("full", step, size, skill)
    log("smoke", 0, 8, 50)
    open_ranks(root / "killed", [10, 20])
    run(root / "resumed", batches=2)
    run(root / "resumed")
    served = Served(root)
    served.run(7)
    with join(root / "long"), page_of(served) as page:
        served.run(1)
        expect(page.locator("#runs .verdict")).to_contain_text("over 300 samples: 0.")
        expect(page.locator("#runs .verdict")).to_contain_text("at full, step 1")
        assert page.locator("#runs .run").all_inner_texts()[:2] == ["full", "smoke"]
        assert page.locator("#runs .best .size").all_inner_texts() == ["300 samples", "8 samples"]
        assert "confusion_matrix" not in page.inner_text("#runs")
        killed = page.locator("#running .entry", has_text="killed")
        expect(killed).to_contain_text("stopped No heartbeat: ranks 0, 1.")
        assert "left" not in killed.inner_text()

        long = page.locator("#running .entry", has_text="long /")
        expect(long).to_contain_text("No estimate yet.")
        (key,) = (
            one.summary.fields["key"] for one in served.state.entries() if one.attempt.run == "long"
        )
        values = {"log_loss": 1.25, LONG: 0.5}
        estimate = replace(served.state.result(key), metrics=values, notes={"estimate": "Of 80."})
        served.state.put_estimate(replace(estimate, intervals={"log_loss": [1, 2], LONG: [0, 1]}))
        expect(long.locator(".tile")).to_have_text(
            [f"{LONG}≈ 0.500095% interval: 0 to 1", "log_loss≈ 1.25095% interval: 1 to 2"]
        )
        assert "provisional" in long.inner_text()
        for width in (390, 1280):
            page.set_viewport_size({"width": width, "height": 900})
            for value in page.locator("#runs .latest, .estimate b").all():
                box = value.bounding_box()
                assert box["x"] + box["width"] <= width - 16

        open_evaluation(page, "full", step=3)
        expect(page.locator(".chip", has_text="★")).to_contain_text("1 ★")
        open_evaluation(page, "resumed")
        expect(page.locator("#coverage")).to_contain_text("Workers that took part: 2.")
        assert 'resume="key"' in page.inner_text("#coverage")
