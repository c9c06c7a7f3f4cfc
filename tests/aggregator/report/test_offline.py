"""Which evaluations a report has details of."""

from types import SimpleNamespace

from aggregator.report.offline import MAX_DETAILED, choose_detailed
from aggregator.results.leading import Contender


def steps(run, losses, name="eval", state="complete", method=""):
    return [
        SimpleNamespace(
            run=run,
            name=name,
            path=f"{run}/{name}/{step}",
            state=state,
            has_numbers=True,
            loss=loss,
            method=method,
        )
        for step, loss in enumerate(losses)
    ]


def chosen(results, higher=False):
    contenders = {
        one.path: (Contender("loss", False, higher, one.loss, one.method),)
        if higher is not None and one.state == "complete"
        else ()
        for one in results
    }
    leading = {"eval": "loss", "test": "loss"}
    return [one.path for one in choose_detailed(results, contenders, leading)]


def test_one_run_has_its_latest_and_best_steps():
    results = steps("a", [3, 1, None, 1, 2])
    assert chosen(results) == ["a/eval/4", "a/eval/1"]
    assert chosen(results, higher=True) == ["a/eval/4", "a/eval/0"]
    assert chosen(results, higher=None) == ["a/eval/4"]


def test_every_latest_step_comes_first_if_there_is_room():
    results = [one for run in range(MAX_DETAILED) for one in steps(run, [0, 1])]
    assert chosen(results) == [f"{run}/eval/1" for run in range(MAX_DETAILED)]


def test_of_many_runs_the_best_are_kept_and_no_name_is_left_out():
    results = [one for run in range(20) for one in steps(run, [50, 30 - run, 40])]
    results += steps("old", [0], state="superseded") + steps("z", [99], name="test")
    found = chosen(results)
    assert found[:5] == ["19/eval/1", "19/eval/2", "z/test/0", "18/eval/1", "18/eval/2"]
    assert len(found) == MAX_DETAILED


def test_runs_of_another_recipe_are_ranked_apart():
    results = [one for run in range(20) for one in steps(run, [run])]
    results += steps("strict", [99], method="scorer judge=2")
    assert chosen(results)[:3] == ["0/eval/0", "strict/eval/0", "1/eval/0"]
