"""Several rows for one id, and what `weight` does to a result."""

import numpy as np
import pytest
from torch.utils.data import DistributedSampler

from tests.support.jobs import evaluate, failure_of, only_result, write_ranks
from tests.support.processes import cli, json_lines
from writer import InputError, Mean, Sum, Writer


def generations(ids, draws):
    """Draws 0 and 1 are right, so pass@1 over eight draws is 0.25."""
    return [(ids, {"draw": [n] * len(ids), "correct": [n < 2] * len(ids)}) for n in draws]


LEFT_EARLY = [generations([0, 1], range(8)), generations([2, 3, 4, 5], range(4))]


def test_uneven_draws_get_a_note(root):
    write_ranks(root, LEFT_EARLY, size=6)
    result = only_result(root)
    assert result.metrics["pass@1"] == pytest.approx(5 / 12)
    assert "ids 2, 3, 4, 5 have fewer than 8" in result.notes["draw_counts"]
    assert "draws=8" in result.notes["draw_counts"]


def test_declared_draws_count_towards_coverage(root):
    write_ranks(root, LEFT_EARLY, size=6, draws=8)
    assert "Found 32 of the 48 draws" in failure_of(root)
    assert "the first lacks 4, 5, 6, 7." in failure_of(root)
    (line,) = json_lines(cli("run", root, "--json", "--allow-partial"))
    assert "32 of their 48 draws" in line["notes"]["partial"]


@pytest.mark.parametrize("draws", [None, 8])
def test_whole_draws_get_no_note(root, draws):
    ranks = [generations(range(6), range(rank, 8, 2)) for rank in range(2)]
    write_ranks(root, ranks, size=6, draws=draws)
    result = only_result(root)
    assert (result.metrics["pass@1"], result.notes) == (0.25, {})


@pytest.mark.parametrize(
    ("numbers", "message"), [([1, 2], "Id 0 has draw 2, but draws=2"), ([0, None], "None at ids 0")]
)
def test_draws_that_are_not_numbered_from_0(root, numbers, message):
    write_ranks(root, [[([0, 0], {"draw": numbers, "x": [1, 2]})]], size=1, draws=2)
    assert message in failure_of(root)


def test_draws_need_their_column_and_every_rank(root):
    with Writer(root, size=1, draws=2, rank=0, world_size=2, attempt="a") as writer:
        writer.log([0], draw=[0])
    with (
        Writer(root / ".other", size=1, draws=2) as writer,
        pytest.raises(InputError, match="`draw`"),
    ):
        writer.log([0], x=[1])
    Writer(root, size=1, rank=1, world_size=2, attempt="a").close()
    assert "disagree on draws=" in failure_of(root)


def random_draws(batches_by_rank, *, draws_outermost):
    noise = np.random.default_rng(0)
    ranks = []
    for batches in batches_by_rank:
        calls = [(n, ids) for ids in batches for n in range(4)]
        calls = sorted(calls, key=lambda call: call[0]) if draws_outermost else calls
        ranks.append(
            [(ids, {"draw": [n] * len(ids), "x": noise.random(len(ids))}) for n, ids in calls]
        )
    return ranks


@pytest.mark.parametrize("draws_outermost", [False, True])
def test_padding_repeats_every_draw(root, draws_outermost):
    sampled = [[list(DistributedSampler(range(20), 3, rank))] for rank in range(3)]
    filled = [[0, 1, 2], [6, 0, 1]], [[3, 4, 5], [2, 3, 4]]  # as Accelerate fills the last batch
    for name, batches, size, repeats in [("sampled", sampled, 20, 4), ("filled", filled, 7, 20)]:
        write_ranks(root / name, random_draws(batches, draws_outermost=draws_outermost), size=size)
        result = only_result(root / name)
        assert (result.state, result.samples, result.duplicates) == ("complete", size, repeats)
    counter = random_draws([[[0, 1, 2]]] * 2, draws_outermost=draws_outermost)
    write_ranks(root / "counter", counter, size=None)
    assert "padding does not explain" in failure_of(root / "counter")


def test_views_logged_as_draws_are_said_to_be_scored_apart(root):
    views = [
        ([0, 1], {"draw": [n, n], "probs": [0.9 - 0.5 * n, 0.1], "target": [1, 0]}) for n in (0, 1)
    ]
    write_ranks(root, [views], size=2)
    result = only_result(root)
    assert result.metrics["accuracy"] == 0.75
    assert "The 2 ids have 4 draws" in result.notes["draws"]


def test_a_weighted_result_says_so(root):
    columns = {"pred": [1.0, 2], "target": [1.0, 4]}
    assert "weight" not in evaluate(root / "plain", columns).notes
    weighted = evaluate(root / "kilograms", {**columns, "weight": [70, 90]})
    assert "weighted by the column 'weight'" in weighted.notes["weight"]


def test_a_batch_value_that_cannot_be_weighted_is_null(root):
    batches = [
        ([n], {"weight": [n], "each": [x], "plain": Mean(x), "told": Mean(x, n), "all": Sum(x)})
        for n, x in enumerate([1.0, 3.0])
    ]
    write_ranks(root, [batches], size=2)
    result = only_result(root)
    assert result.metrics == {"mean:each": 3, "mean:plain": None, "mean:told": 3, "sum:all": None}
    assert {key for key, note in result.notes.items() if "cannot be applied" in note} == {
        "mean:plain",
        "sum:all",
    }
