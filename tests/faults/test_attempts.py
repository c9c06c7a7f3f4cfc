"""No mix of evaluations passes in silence if there was evidence of it."""

import random
import shutil
import warnings
from collections import Counter

import pytest

from aggregator.api import run_once
from aggregator.settings import Settings
from tests.faults import IN_FULL
from tests.faults.attempt_model import Scenario
from writer import EvaluationFailed
from writer.format.storage import Folder


def judge(scenario, result):
    ranks = scenario.opened[result.attempt]
    values = {one.value for one in ranks}
    for one in ranks:  # the job is told what the aggregator says
        try:
            seen = one.writer.poll()
        except EvaluationFailed:
            seen = None
        assert (seen.metrics if seen else {}) == result.metrics
    is_whole = sum(one.committed for one in ranks) == scenario.world_size
    if not scenario.is_faulty:
        assert (result.has_numbers, result.notes.get("ranks")) == (is_whole, None)
    if not is_whole:
        assert not result.has_numbers
        return "unfinished"
    if len(values) == 1:
        assert result.metrics in ({}, {"mean:x": values.pop()})
        if not result.has_numbers:
            return "unmixed, refused"
        return "unmixed, with a note" if "ranks" in result.notes else "exact"
    if not result.has_numbers:
        return "mixed, refused"
    assert not scenario.must_fail(result.attempt)
    if "ranks" in result.notes:
        return "mixed, with a note"
    assert not scenario.could_show(result.attempt)
    return "mixed, with no evidence"


@pytest.mark.slow
def test_ranks_that_retry_skip_restart_and_reuse_ids(root):
    scenarios, counts = 1000 if IN_FULL else 60, Counter()
    for seed in range(scenarios):
        scenario = Scenario(root, random.Random(seed))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Another job is writing")  # all share this process
            scenario.play()
        for result in run_once(Folder.at(root), Settings(predictions=False)):
            try:
                counts[judge(scenario, result)] += 1
            except AssertionError as error:
                raise AssertionError(f"seed {seed}: {result}") from error
        shutil.rmtree(root, ignore_errors=True)
    print(f"{scenarios} jobs, {counts.total()} attempts: {dict(sorted(counts.items()))}")
    assert min(counts[kind] for kind in ("exact", "mixed, refused", "mixed, with a note")) > 1
