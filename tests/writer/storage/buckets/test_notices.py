"""Notices are hints, so no fault of theirs may reach an evaluation or a command."""

import pytest

from tests.support.processes import cli
from writer.format import notices, paths
from writer.format.records import Record, encode_record
from writer.storage.buckets import limits
from writer.storage.folder import Folder

pytestmark = pytest.mark.slow
ROOT = "s3://bucket/team/user/run"


def test_credentials_that_may_not_read_above_the_root(faulty, tmp_path):
    faulty.objects[f"{paths.NOTICES}/{paths.NOTICES_WANTED}"] = encode_record(Record())
    closed = (f"team/user/{paths.NOTICES}", f"team/{paths.NOTICES}")
    faulty.fault = lambda method, key: key.startswith(closed) and (403, "AccessDenied")
    (file := tmp_path / "rows.csv").write_text("id,pred,target\n0,1,1\n")
    for command in [["import", file, "--into", ROOT, "--id", "id"]] * 2 + [["clean", ROOT]]:
        done = cli(*command)
        assert done.returncode == 0, done.stderr
    for folder in ("team/user/run/", ""):
        assert any(
            key.startswith(f"{folder}{paths.NOTICES}/") and paths.NOTICES_WANTED not in key
            for key in faulty.objects
        )


def test_a_notice_that_is_never_taken_leaves_the_evaluation_its_time(faulty, monkeypatch):
    monkeypatch.setattr(limits, "BRIEF_SECONDS", 0)
    monkeypatch.setattr(limits, "GRACE_SECONDS", 0.2)
    monkeypatch.setattr(notices, "RETRY_SECONDS", 0)
    faulty.fault = lambda method, key: (503, "SlowDown")
    budget = limits.OutageBudget()
    notices.post_notices(Folder.at(f"{ROOT}/eval/0/a", budget))
    assert faulty.access_keys
    assert budget.seconds_left == limits.BUDGET_SECONDS
