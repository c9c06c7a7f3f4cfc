import numpy as np
import pytest

from tests.support import evaluations
from tests.support.boxes import G, found
from tests.support.browser import chromium, open_evaluation, visiting
from tests.support.cards import car
from tests.support.evaluations import HOSTILE
from tests.support.processes import watching

pytestmark = pytest.mark.slow
IDS = [f"/{'long/' * 30}{middle}/{'name' * 30}.png" for middle in ("left", "right")]
MASK = np.ones((1, 10, 10), bool)
HEADS = {
    "regression": {"pred": np.array([1000.2, 1000.4]), "target": np.zeros(2)},
    "segmentation": {"pred": np.ones((2, 4, 6), int), "target": np.zeros((2, 4, 6), int)},
    "detection": {
        "pred": [found(G, masks=MASK, labels=[1])] * 2,
        "target": [{"boxes": [G], "labels": [0], "masks": MASK}] * 2,
        "image": np.ones((2, 10, 10)),
    },
    "detection3d": {"pred": [[car(1.0, detection_score=0.5)]] * 2, "target": [[car(1.5)]] * 2},
    "text": {"pred": [f"{HOSTILE} cat"] * 2, "target": [f"{HOSTILE} dog"] * 2},
    "tagging": {"pred": [["O"]] * 2, "target": [["B-" + "long" * 30]] * 2},
    "retrieval": {"ids": [[HOSTILE]] * 2, "scores": [[1.0]] * 2, "relevance": [{HOSTILE: 1}] * 2},
}
OVERFLOWING = """() => [...document.querySelectorAll(".sample, dialog")].filter((one) =>
    one.scrollWidth > one.clientWidth || one.getBoundingClientRect().right > innerWidth).length"""


def test_every_view_and_the_dialog_on_the_live_page(root):
    tasks = {name: name for name in HEADS}
    evaluations.log(root, HEADS, 2, IDS, world_size=1, task=tasks, metrics="mae")
    with (
        watching(root, "--port", "0") as daemon,
        chromium() as browser,
        visiting(browser, daemon.address) as page,
    ):
        card, dialog = page.locator("#worst .sample").first, page.locator("dialog.enlarged")
        card.wait_for()
        assert page.locator("#worst .sample-value b").all_inner_texts() == ["1,000.4", "1,000.2"]
        first, second = page.locator("#worst .sample-id").all_inner_texts()
        assert ("right" in first, "left" in second, len(first) < 60) == (True, True, True)
        assert "could not be drawn" not in card.inner_text()
        assert card.locator(".map").evaluate_all("all => all.map(m => m.naturalWidth)") == [6] * 3
        assert card.locator(".words mark").all_inner_texts() == ["cat", "dog"]
        assert card.locator(".words").first.inner_text() == f"{HOSTILE} cat"
        assert card.locator(".tag-list .is-false").inner_text() == "O"
        assert HOSTILE in card.locator("tr.is-matched").inner_text()
        assert card.locator("polygon.is-matched").count() == 2
        assert "IoU 0.5" in page.inner_text("#worst .sample-rules")

        false, photo = card.locator("polygon.is-false").first, card.locator(".photo").first
        assert false.bounding_box() == pytest.approx(photo.bounding_box(), abs=10)
        assert card.locator(".box-label.is-false").first.inner_text() == "class 1 0.9"
        card.get_by_role("button", name="1 false").first.press("Enter")
        assert not false.is_visible()

        photo.locator("..").click()
        assert dialog.locator(".sample-id").inner_text() == IDS[1]
        assert (
            dialog.locator(".photo").first.bounding_box()["width"] > photo.bounding_box()["width"]
        )
        page.keyboard.press("ArrowRight")
        assert dialog.locator(".sample-id").inner_text() == IDS[0]
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(OVERFLOWING) == 0
        page.keyboard.press("Escape")
        dialog.wait_for(state="detached")

        card.locator(".sample-id").press("Enter")
        evaluations.log(root, evaluations.regression(3), 3, world_size=1, step=77)
        page.get_by_text("Open step 77").wait_for()
        assert dialog.is_visible()
        open_evaluation(page, "evals", step=77)
        dialog.wait_for(state="detached")
