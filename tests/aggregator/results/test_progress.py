"""Progress against the total, for evaluations that cannot be resumed."""

import json
import re
import time

import pytest

from aggregator.directory import liveness
from aggregator.results.progress import progress_of
from aggregator.results.status import read_all_statuses
from tests.support.open_ranks import open_ranks
from tests.support.processes import cli
from writer import Writer
from writer.storage.folder import Folder


def progress_in(root):
    (status,) = read_all_statuses(Folder.at(root), 900, everything=False)
    return progress_of(status)


@pytest.mark.parametrize(
    ("rows", "options", "done", "rate", "seconds_left", "share"),
    [
        ([10, 40], {}, 50, 5, 40, 50),  # the slower rank decides
        ([10, 70], {}, 80, 8, 2.5, None),  # the job does not share evenly
        ([20, 80], {"draws": 2}, 50, 5, 40, 100),
        ([10, 40], {"size": None}, 50, 5, None, None),
        ([10, 0], {}, 10, 1, None, 50),
        ([10], {"world_size": 2}, 10, 1, None, 50),
        ([90, 90], {}, 100, 18, None, None),
    ],
)
def test_the_totals(root, rows, options, done, rate, seconds_left, share):
    open_ranks(root, rows, **options)
    progress = progress_in(root)
    assert progress.share == share
    assert progress.totals == {
        "done": done,
        "size": options.get("size", 100),
        "samples_per_second": rate,
        "seconds_left": seconds_left,
        "live": len(rows),
        "gone": 0,
    }


def test_a_writer_tells_its_size_when_it_opens(root):
    with Writer(root, size=4, rank=0, world_size=2, attempt="a") as writer:
        assert (progress_in(root).size, progress_in(root).share) == (4, 2)
        writer.log([0, 1], x=[1, 2])
    progress = progress_in(root)
    assert [one.state for one in progress.ranks] == ["not started", "committed"]
    assert progress.totals["done"] == 2


@pytest.mark.slow
def test_a_report_tells_the_abandoned_from_the_running(root, monkeypatch):
    monkeypatch.setattr(liveness, "CONFIRM_SECONDS", 0)
    open_ranks(root, [10, 20], written_at=time.time() - 86_400)
    open_ranks(root, [5, 6], step=1)
    assert cli("report", root, "-o", root / "report.html").returncode == 0
    data = re.search(r'id="data">(.*?)</script>', (root / "report.html").read_text())[1]
    dead, running = json.loads(data)["evaluations"]
    assert (dead["state"], 86_400 <= dead["quiet_seconds"] < 87_000) == ("abandoned", True)
    assert (running["state"], running["quiet_seconds"]) == ("waiting", None)
    assert [(one["rows"], one["expected"]) for one in running["ranks"]] == [(5, 50), (6, 50)]
