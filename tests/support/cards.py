"""Logs some samples, and builds their cards as the pages do."""

import base64
import io

import numpy as np
from PIL import Image

from aggregator.analysis.rescore import Rescorer
from aggregator.analysis.worst import extras_for
from aggregator.planning.config import load_config
from aggregator.report.samples.cards import render_samples
from aggregator.settings import IN_THREADS, Settings
from tests.support import evaluations
from tests.support.jobs import count_rows, only_result


def cards_of(root, columns, config="", ids=None, most=None, **options):
    """Returns the result, and a card for each of the first `most` rows in the order of the ids."""
    evaluations.log(root, columns, count_rows(columns), ids, world_size=1, **options)
    (path := root.parent / "config.toml").write_text(config)
    result = only_result(root, config=path)
    assert result.state == "complete", result.error
    return result, cards_in(result, Settings(config=load_config(path)), most)


def cards_in(result, settings, most=None):
    rescorer = Rescorer(result, settings, IN_THREADS, extras_for(result.tasks))
    return render_samples(rescorer, settings, rescorer.everything[:most])["rows"]


def views_of(root, columns, config="", ids=None, **options):
    return [card["views"][0] for card in cards_of(root, columns, config, ids, **options)[1]]


def pixels_of(url):
    """Decodes a data URL to [H, W, 4]."""
    encoded = base64.b64decode(url.partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(encoded)).convert("RGBA")).astype(int)


def png(pixels):
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "PNG")
    return encoded.getvalue()


def car(x, y=0.0, **more):
    box = {"translation": [x, y, 0.0], "size": [2.0, 4.0, 1.5], "yaw": 0.0}
    return {**box, "detection_name": "car", **more}
