"""Only one process can write as a rank of an attempt."""

import pytest

from tests.support.jobs import failure_of, write_ranks
from tests.support.two_ranks import RANKS
from writer import SetupError


def test_a_second_program_under_one_job_token_spoils_the_attempt(root, monkeypatch):
    monkeypatch.setattr("writer.api.next_attempt", lambda *_: "token-1")
    write_ranks(root, RANKS, size=2, attempt=None)
    with pytest.raises(SetupError, match="its own torchrun or srun"):
        write_ranks(root, RANKS, size=2, attempt=None)
    assert "A second process claimed rank 0" in failure_of(root)
