"""The comparison as a file, and on the live page's route."""

import json
import socket
import urllib.error
import urllib.request
from urllib.parse import urlsplit

import numpy as np
import pytest

from tests.support import evaluations
from tests.support.browser import chromium, visiting
from tests.support.processes import cli, eventually, watching

METRICS = "accuracy,log_loss,mean:noise,mean:size"


def log_pair(root):
    """B is far more skilled. Its `size` is larger, and its `noise` differs only by chance."""
    for run, skill in (("a", 0.5), ("b", 3)):
        columns = evaluations.classification(100, 3, skill)
        columns["noise"] = np.arange(100.0)[:: 1 if run == "a" else -1]
        columns["size"] = np.arange(100.0) + skill
        columns["prompt"] = [evaluations.HOSTILE] * 100
        evaluations.log(root / run, columns, 100, world_size=1, metrics=METRICS)
    return "compare", root / "a", root / "b", "--resamples", "50"


@pytest.mark.slow
def test_the_file_shows_what_the_command_found(root, tmp_path):
    command, file = log_pair(root), tmp_path / "new" / "both.html"
    plain, done = cli(*command, "--json"), cli(*command, "--json", "-o", file)
    assert (done.returncode, done.stdout) == (1, plain.stdout)
    assert list(file.parent.iterdir()) == [file]
    found = json.loads(done.stdout)
    with chromium() as browser, visiting(browser, file.as_uri()) as page:
        text = page.inner_text("#comparison")
        for said in (found["verdict"], *found["findings"], "50 resamples", evaluations.HOSTILE):
            assert said.lower() in text.lower()
        names = page.locator("#differences [role=cell]:first-child").all_text_contents()
        assert set(names) == {"accuracybetter", "log_lossbetter", "mean:sizehigher", "mean:noise"}
        classes = page.locator("#changed-classes [role=cell]:first-child").all_text_contents()
        assert classes == [one["class"] for one in found["changed_classes"]]
        assert page.inner_text(".answer") == found["answer"]
        ids = [str(one) for one in found["fixed_ids"][:20] for _ in "ab"]
        assert (len(ids), found["broken"]) == (40, 0)
        assert page.locator(".sample-id").all_inner_texts() == ids

        loss = page.locator("#differences [role=row]", has_text="log_loss")
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            span, zero = (loss.locator(one).bounding_box() for one in (".span", ".reference"))
            assert 0 < span["x"] < span["x"] + span["width"] < zero["x"] < width
            a, b = (page.locator(".sample").nth(at).bounding_box() for at in (0, 1))
            assert (a["y"] == b["y"]) == (width == 1280)


@pytest.mark.parametrize(
    ("output", "said"),
    [(".", "is a folder"), ("new/", "is a folder"), ("file/both.html", "Cannot write -o file/")],
)
def test_a_bad_output_is_refused_before_any_work(tmp_path, output, said):
    (tmp_path / "file").touch()
    done = cli("compare", "absent", "absent", "-o", output, cwd=tmp_path)
    assert (done.returncode, said in done.stderr) == (2, True)


def get(daemon, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(daemon.address + path, timeout=120) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def complete(daemon, count):
    def listed():
        found = [one for one in get(daemon, "api/evaluations") if one["state"] == "complete"]
        return len(found) == count and found

    return [one["key"] for one in eventually(listed)]


@pytest.mark.slow
def test_the_route_follows_a_rerun(root):
    expected = json.loads(cli(*log_pair(root), "--json").stdout)
    with watching(root, "--port", "0", "--ci", "--resamples", "50") as daemon:
        route = "api/compare?a={}&b={}".format(*complete(daemon, 2))
        found = get(daemon, route)
        assert {row.pop("key"): row for row in found["metrics"]} == expected["metrics"]
        assert get(daemon, "api/compare?a=none&b=none")[0] == 404
        assert get(daemon, "api/compare")[0] == 400

        (root / "b").rename(root.parent / "old")
        log_pair(root.parent / "again")
        (root.parent / "again" / "a").rename(root / "b")

        def is_identical():
            found = get(daemon, route)
            return isinstance(found, dict) and found["verdict"] == "identical"

        eventually(is_identical)


@pytest.mark.slow
def test_an_endless_comparison_holds_nothing_up(root):
    log_pair(root)
    with watching(root, "--port", "0", "--resamples", str(10**9), "--ci") as daemon:
        a, b = complete(daemon, 2)
        address = urlsplit(daemon.address)

        def ask():
            connection = socket.create_connection((address.hostname, address.port))
            request = f"GET /api/compare?a={a}&b={b} HTTP/1.1\r\nHost: {address.netloc}\r\n\r\n"
            connection.sendall(request.encode())
            return connection

        waiting = [ask() for _ in range(50)]  # more than the server has threads
        assert len(get(daemon, "api/evaluations")) == 2
        for connection in waiting:
            connection.close()
        assert get(daemon, f"api/compare?a={a}&b={a}")["verdict"] == "identical"
        with ask():
            assert len(get(daemon, "api/evaluations")) == 2
            daemon.terminate()
            assert daemon.wait(60) == 0


@pytest.mark.slow
def test_a_sample_with_a_value_on_one_side_is_among_the_changed(root, tmp_path):
    target = [["O", "O"], ["B-PER", "B-LOC"], ["B-PER", "O"]]
    for run, pred in (("a", target), ("b", [["B-LOC", "O"], ["B-PER", "O"], target[2]])):
        evaluations.log(root / run, {"pred": pred, "target": target}, 3, world_size=1)
    file = tmp_path / "both.html"
    done = cli("compare", root / "a", root / "b", "--resamples", "50", "--json", "-o", file)
    changed = [
        (one["id"], one["a"], one["b"]) for one in json.loads(done.stdout)["changed_samples"]
    ]
    assert changed == [(0, None, 0), (1, 1, pytest.approx(2 / 3))]
    with chromium() as browser, visiting(browser, file.as_uri()) as page:
        assert page.locator("#changed-samples .sample-value b").all_inner_texts() == [
            "null",
            "0",
            "1",
            "0.6667",
        ]
        assert "with a value on one side only: 1." in page.inner_text("#comparison")
