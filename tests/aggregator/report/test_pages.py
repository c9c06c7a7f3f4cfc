"""The report and the live page, in a real browser."""

import json
import socket
import urllib.error
import urllib.request

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import evaluations, resuming
from tests.support.browser import chromium, drawn_charts, open_evaluation, visiting
from tests.support.jobs import only_result
from tests.support.processes import cli, cli_process, watching
from writer import Writer

pytestmark = pytest.mark.slow
CLASSIFICATION_CHARTS = {"confusion", "pr", "roc", "calibration", "classes", "time"}


@pytest.fixture
def browser():
    with chromium() as found:
        yield found


def write_report(root, *flags):
    done = cli("report", root, "-o", root / "report.html", *flags)
    assert done.returncode == 0, done.stderr
    return (root / "report.html").as_uri()


def test_the_report_of_each_task(root, browser):
    images = np.random.default_rng(0).random((400, 3, 8, 8))
    for step in range(3):
        columns = {**evaluations.classification(skill=step), "image": images}
        evaluations.log(root, columns, 400, step=step, name="photos")
    evaluations.log(root, evaluations.text(), 60, name=evaluations.HOSTILE)
    evaluations.log(root, evaluations.detection(), 40, name="boxes")
    evaluations.log(root, evaluations.regression(), 300, name="depth")
    Writer(root, size=1, name="late", rank=0, world_size=2, attempt="a").close()
    resuming.run(root, batches=1, name="paused", resume="<b>first")
    for batches in (1, None):
        resuming.run(root, batches, name="resumed", resume="<b>second")

    with visiting(browser, write_report(root), viewport={"width": 390, "height": 800}) as page:

        def choose(name, step=0):
            open_evaluation(page, "evals", name, step)
            charts = drawn_charts(page)
            assert page.evaluate("document.documentElement.scrollWidth") <= 390
            return charts

        assert choose("photos", 2) == CLASSIFICATION_CHARTS
        assert page.locator("#trends .main .step").all_text_contents() == ["0", "1", "2"]
        assert "south" in page.inner_text("#slices")
        assert "402 rows were logged and 2 dropped" in page.inner_text("#coverage")
        assert "no trace of rank 1" in page.inner_text("#running")
        assert page.locator("#worst img").first.evaluate("image => image.naturalWidth") == 8
        logits = columns["logits"].astype(float)
        losses = np.log(np.exp(logits).sum(axis=1)) - logits[range(400), columns["target"]]
        assert page.locator("#worst .sample-id").first.inner_text() == str(losses.argmax())

        assert 'resume="<b>first"' in page.inner_text("#running")
        choose("resumed")
        proof = page.inner_text("#coverage")
        assert 'resume="<b>second"' in proof
        assert "Workers that took part: 2. Samples begun again: 0. Shards" in proof
        assert ("resume-" in proof, "rank" in page.inner_text("#health").lower()) == (False, False)

        assert choose("boxes") == {"classes", "time"}
        assert choose("depth") == {"residuals", "time"}
        choose(evaluations.HOSTILE)
        assert evaluations.HOSTILE in page.inner_text("#worst")
        assert "<b>de" in page.inner_text("#slices")
        assert (page.locator("img").count(), page.title()) == (0, "evals - Gatherless")


def test_a_thousand_classes_stay_readable(root, browser):
    columns = evaluations.classification(4000, 1000, skill=4)
    evaluations.log(root, columns, 4000)
    with visiting(browser, write_report(root), color_scheme="dark") as page:
        assert drawn_charts(page) == CLASSIFICATION_CHARTS
        assert page.locator("[data-kind=classes] .mark-rect.role-mark > *").count() == 25
        present = len(np.union1d(columns["target"], columns["logits"].argmax(axis=1)))
        assert f"20 of {present:,} classes" in page.inner_text("#pictures")


def test_a_million_samples_stay_small(root):
    columns = evaluations.classification(10**6, 2)
    del columns["site"]
    evaluations.log(root, columns, 10**6, batch_size=50_000)
    write_report(root)
    assert (root / "report.html").stat().st_size < 10**7
    assert cli("report", root, "--by", "agee", "-o", root / "bad.html").returncode == 2


def test_the_live_page(root, browser):
    with watching(root, "--port", "0") as daemon, visiting(browser, daemon.address) as page:
        page.get_by_text("No evaluations yet").wait_for()
        page.evaluate("window.notReloaded = true")
        evaluations.log(root, evaluations.classification(), 400)
        assert drawn_charts(page) == CLASSIFICATION_CHARTS
        with Writer(root, size=3, step=1) as writer:
            writer.log([0, 1, 2], logits=np.eye(3), target=[0, 1, 2])
            page.locator("#running td", has_text="running").wait_for()
            page.locator("#running td").get_by_text("3", exact=True).wait_for()
        page.get_by_role("button", name="Open step 1").click()
        page.locator("#coverage", has_text="3 rows were logged").wait_for()
        assert page.locator("#trends .main .dot").count() == 2
        assert page.evaluate("window.notReloaded")


def test_the_api(root, tmp_path):
    evaluations.log(root, evaluations.regression(), 300, name='a"b\\', step=7)
    evaluations.log(tmp_path / "private", evaluations.regression(), 300)
    (root / "link").symlink_to(tmp_path / "private")
    with watching(root, "--port", "0") as daemon:
        daemon.next()
        assert daemon.address.startswith("http://127.0.0.1:")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def get(path, **options):
            try:
                with opener.open(urllib.request.Request(daemon.address + path, **options)) as reply:
                    return reply.read().decode()
            except urllib.error.HTTPError as error:
                return error.code

        assert get("healthz") == "ok\n"
        (listed,) = json.loads(get("api/evaluations"))
        assert json.loads(get(f"api/evaluations/{listed['key']}")) == only_result(root).to_dict()
        samples = [
            one
            for family in text_string_to_metric_families(get("metrics"))
            for one in family.samples
        ]
        (mae,) = [one for one in samples if one.labels.get("metric") == "mae"]
        assert (mae.labels["name"], mae.value) == ('a"b\\', listed["metrics"]["mae"])
        assert get("api/evaluations/..%2Fprivate") == get("link/eval/0/a/attempt.json") == 404
        assert get("api/evaluations", method="POST") == 405
        assert get("healthz", headers={"Host": "rebound.example"}) == 400


def test_a_port_in_use(root):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli_process("watch", root, "--port", taken.getsockname()[1])
    assert (done.returncode, "Choose another --port" in done.stderr) == (2, True)


def test_runs_of_different_tasks_under_one_name(root, browser):
    columns = evaluations.regression()
    for step in range(2):
        evaluations.log(
            root / "depth", {**columns, "pred": columns["target"] + 0.25}, 300, step=step
        )
    columns["pred"][123] = np.nan
    evaluations.log(root / "nan", columns, 300)
    evaluations.log(root / "words", evaluations.text(), 60)
    address = write_report(root, "--by", "language", "--ci", "--resamples", "10")
    with visiting(browser, address) as page:

        def choose(run, step=0):
            open_evaluation(page, run, step=step)
            drawn_charts(page)

        choose("words")
        assert " to " in page.inner_text("#slices")
        choose("depth", 1)
        assert "0.25" in page.locator("#trends .card", has_text="mae").inner_text()
        choose("nan")
        assert page.locator("#worst .sample-id").first.inner_text() == "123"
