"""`aggregator export` to COCO's results format."""

import json

import numpy as np
import pytest

from tests.support.boxes import G, found
from tests.support.jobs import only_result, write_ranks
from tests.support.processes import cli


def test_export_takes_the_image_id_from_the_target(root, tmp_path):
    box = {"boxes": [[0, 0, 1, 1]], "labels": [0]}
    none = {"boxes": [], "labels": [], "scores": []}
    nothing = ([0], {"pred": [none], "target": [{**box, "image_id": 7}]})
    something = ([1], {"pred": [{**box, "scores": [1.0]}], "target": [{**box, "image_id": 42}]})
    write_ranks(root, [[nothing, something]], size=2)
    cli("export", root, "-o", tmp_path / "results.json")
    assert [one["image_id"] for one in json.loads((tmp_path / "results.json").read_text())] == [42]


@pytest.mark.parametrize(
    ("index", "pred", "message"),
    [([("a", 1)], found(G), "cannot be a tuple"), ([7], found(G, scores=[np.nan]), "ids 7")],
)
def test_export_refuses_what_coco_cannot_hold(root, tmp_path, index, pred, message):
    write_ranks(root, [[(index, {"pred": [pred]})]], size=1)
    only_result(root)
    done = cli("export", root, "-o", tmp_path / "results.json")
    assert done.returncode
    assert message in done.stderr
    assert not (tmp_path / "results.json").exists()
