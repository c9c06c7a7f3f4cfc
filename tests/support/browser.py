import shutil
from contextlib import contextmanager
from urllib.parse import quote, urlencode

import pytest

URI_MARKS = "!*'()"  # what JavaScript's encodeURIComponent leaves, and Python's quote does not


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("Chromium is not on PATH")
    flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=flags) as browser,
    ):
        yield browser


@contextmanager
def visiting(browser, address, expected=None, **options):
    """A page that must log no error or warning, and ask for nothing from anywhere else.

    A complaint that holds the text `expected` is allowed.
    """
    page, complaints, requests = browser.new_page(**options), [], []
    page.set_default_timeout(90_000)
    page.on(
        "console", lambda m: complaints.append(m.text) if m.type in ("error", "warning") else None
    )
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address)
    try:
        yield page
    finally:
        page.close()
    complaints = [one for one in complaints if not (expected and expected in one)]
    assert not complaints, complaints
    outside = [url for url in requests if not url.startswith((address, "data:"))]
    assert not outside, outside


def open_evaluation(page, run, name="eval", step=0):
    """Follows a link to an evaluation, with no other choice made."""
    link = urlencode({"key": f"{run}/{quote(name, safe=URI_MARKS)}/{step}"})
    page.evaluate("link => { location.hash = link }", link)
    page.locator("#evaluation > h2", has_text=f"{run} / {name}, step {step}").wait_for()


def drawn_charts(page):
    """Waits until every chart has marks, and returns their kinds."""
    page.wait_for_selector("#coverage")
    charts = page.locator(".chart").all()
    for chart in charts:
        chart.locator("svg .role-mark > *").first.wait_for(state="attached")
    return {chart.get_attribute("data-kind") for chart in charts}
