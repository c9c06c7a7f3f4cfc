"""No mix keeps a number if its ranks gave other models, were of other launches, or were refused."""

import random
import shutil
from collections import Counter

import pytest

from aggregator.api import run_once
from aggregator.directory import liveness
from aggregator.settings import Settings
from tests.faults import IN_FULL
from tests.faults.attempt_model import Scenario
from writer import EvaluationFailed
from writer.storage.folder import Folder


def judge(scenario, result):
    ranks = scenario.opened[result.step, result.attempt]
    values = {one.value for one in ranks}
    for one in ranks:  # the job is told what the aggregator says
        try:
            seen = one.writer.poll()
        except EvaluationFailed:
            seen = None
        assert (seen.metrics if seen else {}) == result.metrics
    is_whole = sum(one.committed for one in ranks) == scenario.world_size
    if not scenario.is_faulty:
        assert result.has_numbers
    if not is_whole:
        assert not result.has_numbers
        return "unfinished"
    if len(values) == 1:
        assert result.metrics in ({}, {"mean:x": values.pop()})
        assert result.has_numbers or any(one.saw_a_refusal for one in ranks)
        return "exact" if result.has_numbers else "unmixed, withdrawn"
    if not result.has_numbers:
        return "mixed, no number"
    assert not scenario.gives_model
    assert len({one.token for one in ranks}) == 1
    assert not any(one.saw_a_refusal for one in ranks)
    if len({one.run for one in ranks}) == 1:
        return "mixed, unseen: ranks that each opened a forgotten step once"
    shared = "attempt= and rank=" if "rank" in scenario.ids else "token"
    return f"mixed, unseen: two runs with one {shared}"


@pytest.mark.slow
def test_jobs_that_rerun_restart_retry_skip_and_are_cleaned(root, monkeypatch):
    monkeypatch.setattr(liveness, "CONFIRM_SECONDS", 0)
    scenarios, counts, cleaning = 1000 if IN_FULL else 60, Counter(), Counter()
    for seed in range(scenarios):
        scenario = Scenario(root, random.Random(seed))
        try:
            scenario.play()
            for result in run_once(Folder.at(root), Settings(predictions=False)):
                counts[judge(scenario, result)] += 1
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
        cleaning.update(runs=scenario.cleans, removed=scenario.removed)
        shutil.rmtree(root, ignore_errors=True)
    print(f"{scenarios} jobs, {counts.total()} attempts: {dict(sorted(counts.items()))}")
    print(f"clean: {dict(cleaning)}")
    assert min(counts["exact"], counts["mixed, no number"], cleaning["removed"]) > 1
