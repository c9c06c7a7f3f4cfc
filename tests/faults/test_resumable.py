"""Real workers of a resumable evaluation, under kills, pauses, late files and failing storage."""

import pytest

from tests.faults import IN_FULL
from tests.faults.test_crashes import script

pytestmark = pytest.mark.slow


def test_seeded_schedules(tmp_path):
    count = 500 if IN_FULL else 12
    counts = script("schedules", tmp_path, 0, count)
    print(f"resumable schedules: {counts}")
    assert counts["schedules"] == count
    for kind in ("kills", "joins", "pauses", "with_late_files", "with_two_keys", "redone"):
        assert counts[kind] > 0, kind
    for kind in ("shards_after_the_result", "killed_in_the_check"):
        assert counts[kind] > 0 or not IN_FULL, kind


@pytest.mark.parametrize("kind", ["takeover", "reuse"])
def test_a_fault_at_every_storage_operation(tmp_path, kind):
    counts = script("storage_faults", tmp_path, kind, 1 if IN_FULL else 47)
    print(f"resumable storage faults, {kind}: {counts}")
    assert min(counts["errors"], counts["kills"]) > 0
    assert counts["errors"] + counts["kills"] > counts.get("not_reached", 0)
