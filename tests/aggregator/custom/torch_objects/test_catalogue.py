"""Every class in torchmetrics' catalogue, against the same object on one process."""

import math

import pytest
import torch

from aggregator.custom.torch_objects import updating
from tests.aggregator.custom.torch_objects import catalogue
from tests.support.jobs import evaluate
from tests.support.processes import REPOSITORY

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

# On one process too, its draws change with the batch size.
BY_BATCH = {"BootStrapper"}


def numbers_in(result):
    if isinstance(result, dict | list | tuple):
        parts = result.values() if isinstance(result, dict) else result
        return [number for part in parts for number in numbers_in(part)]
    return [n if math.isfinite(n) else None for n in torch.as_tensor(result).reshape(-1).tolist()]


def on_one_process(name, data):
    metric = catalogue.make(name)
    torch.manual_seed(0)
    for arguments in data.updates:
        metric.update(*arguments)
    return numbers_in(metric.compute())


def check(name, result, expected):
    found = [value for key, value in result.metrics.items() if key.split("/")[0] == name]
    if table := result.tables.get(name):
        cells = [v for k, v in table.items() if k not in ("class", "target", "pred", "axis0")]
        found += [cell for column in cells for cell in column]
        found, expected = (sorted(filter(None, numbers)) for numbers in (found, expected))
    assert any(number is not None for number in found), (name, result.notes.get(name))
    assert found == pytest.approx(expected, rel=2e-5, abs=1e-6), (name, result.notes.get(name))


def test_every_class_equals_itself_on_one_process(tmp_path, monkeypatch, subtests):
    by_data = {}
    for name in catalogue.runnable():
        by_data.setdefault((catalogue.data_for(name), name in BY_BATCH), []).append(name)
    for (kind, is_by_batch), names in by_data.items():
        monkeypatch.setattr(updating, "ROWS_PER_UPDATE", catalogue.N if is_by_batch else 8)
        data, metrics = catalogue.datasets()[kind], {name: catalogue.make(name) for name in names}
        one, three = (
            evaluate(
                tmp_path / f"{names[0]}{ranks}",
                data.columns,
                metrics,
                world_size=ranks,
                batch_size=5,
                task=data.task,
            )
            for ranks in (1, 3)
        )
        assert (three.metrics, three.tables) == (one.metrics, one.tables)
        for name in names:
            with subtests.test(name):
                check(name, three, on_one_process(name, data))


def test_the_docs_count_the_classes_and_name_the_rest():
    rest = {
        *catalogue.REFUSED,
        *catalogue.TAKES_A_MODEL,
        *catalogue.NEEDS_A_DOWNLOAD,
        *catalogue.NEEDS_A_PACKAGE,
    }
    assert rest | catalogue.BASES <= catalogue.classes().keys()
    page = " ".join((REPOSITORY / "docs/torchmetrics.md").read_text().split())
    working, total = len(catalogue.runnable()), len(catalogue.classes()) - len(catalogue.BASES)
    assert f"has {total} metric classes, and {working} of them are tested" in page
    assert [name for name in rest if f"`{name}`" not in page] == []
