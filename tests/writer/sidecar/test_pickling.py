import pickle
import threading

import pytest
import torch
import torchmetrics
from torchmetrics.classification import BinaryAUROC

from writer import InputError, Writer
from writer.sidecar.metrics import JobMetrics
from writer.sidecar.pickling import pickle_metric

PRED, TARGET = torch.tensor([0.1, 0.7, 0.4, 0.9]), torch.tensor([0, 0, 1, 1])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "make",
    [BinaryAUROC, torchmetrics.MeanSquaredError, lambda: 2 * torchmetrics.MeanAbsoluteError()],
)
def test_a_used_metric_travels_clean_and_keeps_its_own_state(make, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    used = make().to(device)
    used.process_group = threading.Lock()  # it cannot be copied either
    used.update((PRED.clone().requires_grad_() * 1).to(device), TARGET.to(device))
    sent = pickle.loads(pickle_metric(used))
    assert sent.device.type == "cpu"
    sent.update(PRED / 2, 1 - TARGET)
    assert sent.compute() == make()(PRED / 2, 1 - TARGET)
    assert used.compute().item() == pytest.approx(make()(PRED, TARGET).item())
    assert used.device.type == device


def test_an_unchanged_metric_pickles_to_the_same_bytes():
    metric = torchmetrics.MeanSquaredError()
    first = pickle_metric(metric)
    metric.update(PRED, TARGET)
    assert pickle_metric(metric) == first


def test_a_closure_keeps_tensors_that_numpy_cannot_hold():
    weights = PRED.bfloat16()
    assert torch.equal(pickle.loads(pickle_metric(lambda: weights))(), weights)


def test_each_form_becomes_text():
    class Judge:
        name = "judge"

    collection = torchmetrics.MetricCollection({"auc": BinaryAUROC()}, prefix="val_")
    metrics = ["mae", len, (abs, {"group": "x"}), {"mine": lambda frame: 1}, collection, Judge()]
    assert JobMetrics.of(metrics, has_aggregator=True).texts("0a") == [
        "mae",
        "<job>:len#0a",
        "<job>:abs#0a(group=x)",
        "<job>:named#0a(as=mine)",
        "<job>:named#0a(as=val_auc)",
        "<job>:judge#0a",
    ]


def test_what_cannot_be_sent_is_refused_before_anything_is_written(root):
    lock = threading.Lock()
    for metrics, message in [
        ({"locked": lambda frame: lock}, "'locked' runs in another process.*pickle.*lock"),
        ([lambda frame: 1, lambda frame: 2], "Two metrics are called '<lambda>'"),
        (["mae", {"mae": len}], "Two metrics are called 'mae'"),
    ]:
        with pytest.raises(InputError, match=message):
            Writer(root, size=1, metrics=metrics, aggregate=True)
    assert not root.exists()
