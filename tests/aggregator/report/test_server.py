"""`watch --port` as a process: its API, and its page and metrics over a real S3 server."""

import gzip
import json
import shutil

import pytest

from tests.support import evaluations
from tests.support.browser import chromium, visiting
from tests.support.processes import eventually, watching
from tests.support.prometheus import fetch, needs_prometheus, scraping

pytestmark = pytest.mark.slow
NAME = 'a"b\\ é'


def write(root, error, size=30, **options):
    target = evaluations.regression(size)["target"].round()
    evaluations.log(root, {"pred": target + error, "target": target}, size, name=NAME, **options)


def get(daemon, path):
    return json.loads(fetch(daemon.address + path))


def changes_with(daemon, mae, token=""):
    """Waits until the changes since `token` have an evaluation with this error."""

    def changes():
        found = get(daemon, f"api/changes?since={token}")
        return any(one["metrics"].get("mae") == mae for one in found["changed"]) and found

    return eventually(changes)


def test_a_wiped_root_that_is_written_again_has_new_details(root):
    write(root, 1)
    with watching(root, "--port", "0", "--no-predictions") as daemon:
        (before,) = changes_with(daemon, 1)["changed"]
        path = f"api/evaluations/{before['key']}/details"
        assert get(daemon, path)["proof"]["samples"] == 30
        shutil.rmtree(root)
        write(root, 2, size=60)
        (after,) = changes_with(daemon, 2)["changed"]
        assert (after["key"], after["version"] == before["version"]) == (before["key"], False)
        assert get(daemon, path)["proof"]["samples"] == 60
        packed = fetch(daemon.address + path, **{"Accept-Encoding": "gzip"})
        assert json.loads(gzip.decompress(packed)) == get(daemon, path)


@needs_prometheus
def test_the_api_the_page_and_prometheus_follow_a_bucket(server, tmp_path):
    top = "s3://evals/sweep"
    for step in range(2):
        write(f"{top}/trial", 1 + step, step=step)
    with watching(top, "--port", "0") as daemon, scraping(daemon.address, tmp_path) as query:
        changes_with(daemon, 1)
        first = changes_with(daemon, 2)
        assert (first["reset"], first["trouble"]) == (True, None)
        assert first["changed"] == get(daemon, "api/evaluations")
        old = first["changed"][1]["key"]
        assert get(daemon, f"api/evaluations/{old}")["path"].startswith(f"{top}/trial/")
        with chromium() as browser, visiting(browser, daemon.address) as page:
            page.locator("#coverage", has_text="30 rows were logged").wait_for()

        write(f"{top}/trial", 0.5, step=1, attempt="b")
        update = changes_with(daemon, 0.5, first["token"])
        assert [(one["step"], one["attempt"]) for one in update["changed"]] == [(1, "b")]
        assert (update["reset"], update["removed"]) == (False, [old])
        ((labels, _),) = eventually(lambda: query('gatherless_metric{metric="mae"} == 0.5'))
        assert (labels["run"], labels["name"]) == ("trial", NAME)
        eventually(lambda: query('gatherless_evaluations{state="complete"} == 2'))
