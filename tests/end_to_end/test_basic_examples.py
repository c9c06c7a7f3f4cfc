import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.neighbors import NearestCentroid

from examples import nested_losses, per_sample_records
from tests.support.jobs import only_result
from tests.support.processes import torchrun

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_per_sample_records(root):
    torchrun(3, per_sample_records.__file__, root)
    images, labels = load_digits(return_X_y=True)
    pred = NearestCentroid().fit(images[:1000], labels[:1000]).predict(images[1000:])
    result = only_result(root)
    assert (result.metrics, result.duplicates) == ({"accuracy": np.mean(pred == labels[1000:])}, 1)
    assert [(r["file"], r["nearest"][0], r["ink"]) for r in result.to_pandas()["record"]] == [
        (f"digit-{n}.png", pred[n], image.sum()) for n, image in enumerate(images[1000:])
    ]


def test_nested_losses(root):
    torchrun(3, nested_losses.__file__, root)
    whole = nested_losses.losses_of(nested_losses.make_errors())
    expected = {f"mean:loss/box/{name}": loss.item() for name, loss in whole["box"].items()}
    expected["mean:loss/total"] = whole["total"].item()
    result = only_result(root)
    assert (result.metrics, result.notes) == (pytest.approx(expected, rel=1e-12), {})
