"""Repeats, coverage and order."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aggregator.pipeline.dedup import select_rows
from aggregator.results import predictions
from aggregator.shards import take
from tests.support.jobs import failure_of, only_result, share_out, write_ranks


def scored(ids, wrong=()):
    return ids, {"pred": [int(one not in wrong) for one in ids], "target": [1] * len(ids)}


def test_padding_is_dropped(root):
    write_ranks(root, [[scored([0, 2, 4], {0})], [scored([1, 3, 0], {0})]], size=5)
    result = only_result(root)
    assert (result.metrics["accuracy"], result.samples, result.duplicates) == (0.8, 5, 1)
    assert result.coverage == "verified"


def test_nothing_is_trimmed_when_the_data_divides(root):
    ranks = [[scored([r, r + 2]), scored([r + 4, r + 6], range(4, 8))] for r in range(2)]
    write_ranks(root, ranks, size=8)
    assert only_result(root).metrics["accuracy"] == 0.5


def test_a_rank_with_no_batch(root):
    write_ranks(root, [[([0, 1], {"pred": [1.0, 3.0], "target": [1.0, 1.0]})], []], size=2)
    assert only_result(root).metrics["mse"] == 2


def test_an_empty_evaluation(root):
    write_ranks(root, [[([], {"x": []})], []], size=0, metrics=["accuracy"])
    result = only_result(root)
    assert (result.state, result.metrics, len(result.to_pandas())) == (
        "complete",
        {"accuracy": None},
        0,
    )


@pytest.mark.parametrize(
    ("ids", "size", "message"),
    [
        ([0, 1, 2, 3], 8, "Missing ids: 4, 5, 6, 7. The likely cause is drop_last"),
        ([1, 3], 10**18, "Missing ids: 0, 2, 4, 5, 6, 7, 8, 9 and 999,999,999,999,999,990 more"),
        ([0, 1, 2, 3], 2, "Ids outside 0 to 1: 2, 3."),
        (["a", "b"], 3, "Found 2 distinct samples, but size=3"),
        ([], 2, "Missing ids: 0, 1."),
    ],
)
def test_too_few_or_too_many_samples(root, ids, size, message):
    write_ranks(root, [[scored(ids[::2])], [scored(ids[1::2])]], size=size)
    assert message in failure_of(root)


def test_an_unknown_size_is_unverified_and_gaps_are_reported(root):
    write_ranks(root, [[scored([0, 1, 4])]], size=None)
    result = only_result(root)
    assert (result.state, result.coverage) == ("complete", "unverified")
    assert "gaps at 2, 3" in result.notes["coverage"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (1, 2),
        ("a", "b"),
        ([1, 2, -100], [1, 3]),
        ([1, 2], [1, 2, 3, 4]),
        ({"a": [1.0]}, {"a": [1.5]}),
    ],
)
def test_one_index_with_two_targets(root, first, second):
    write_ranks(root, [[([7], {"target": [first]})], [([7], {"target": [second]})]], size=1)
    result = only_result(root, repeats="first")
    assert "Index 7 was logged with two different targets" in result.error


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.nan, np.nan),
        ([1, 2, -100, -100], [1, 2]),
        ([0, 0, 5, 6], [0, 5, 6]),
        (np.ones((2, 2), int), np.pad(np.ones((2, 2), int), (0, 1), constant_values=255)),
        ({"a": [np.nan]}, {"a": [np.nan]}),
    ],
)
def test_targets_that_differ_only_in_padding(root, first, second):
    write_ranks(root, [[([7], {"target": [first]})], [([7], {"target": [second]})]], size=1)
    result = only_result(root)
    assert (result.state, result.notes) == ("complete", {})


def test_rounding_is_no_difference(root):
    values = np.random.default_rng(0).normal(size=(50, 4))
    write_ranks(root, [[(range(50), {"x": values})], [(range(50), {"x": values + 1e-6})]], size=50)
    assert only_result(root).notes == {}


def test_the_copy_that_is_not_padding_is_kept(root):
    ranks = [[([0, 1], {"x": [1.0, 99.0]})], [([1, 2], {"x": [2.0, 3.0]})]]
    write_ranks(root, ranks, size=3)
    result = only_result(root)
    assert result.metrics == {"mean:x": 2.0}
    assert "1 repeated row differs from the first copy in 'x' (ids 1)" in result.notes["repeats"]


def test_a_last_batch_filled_with_differing_repeats(root):
    batches = [[0, 1, 2], [6, 0, 1]], [[3, 4, 5], [2, 3, 4]]  # as Accelerate fills it
    noise = np.random.default_rng(0)
    write_ranks(root, [[(ids, {"x": noise.random(3)}) for ids in rank] for rank in batches], size=7)
    assert only_result(root).notes["repeats"].startswith("5 repeated rows differ")


@pytest.mark.parametrize(
    "ids_by_rank",
    [[[[0, 1], [2, 3], [4, 5]]] * 2, [[[0, 0, 1, 1]], [[2, 2, 3, 3]]], [[[0, 1], [0, 1]]]],
    ids=["per-rank-counter", "generations", "two-passes"],
)
def test_real_data_is_not_thrown_away_unasked(root, ids_by_rank):
    noise = np.random.default_rng(0)
    ranks = [[(ids, {"x": noise.random(len(ids))}) for ids in rank] for rank in ids_by_rank]
    write_ranks(root, ranks, size=None)
    assert "--repeats first" in failure_of(root)
    assert "first copy of each was kept" in only_result(root, repeats="first").notes["repeats"]


def test_draws_are_not_repeats(root):
    ranks = [
        [([1, 0, 0], {"draw": [0, 1, 0], "x": [3.0, 2.0, 1.0]})],
        [([0], {"draw": [1], "x": [2.0]})],
    ]
    write_ranks(root, ranks, size=2)
    result = only_result(root)
    assert (result.samples, result.duplicates) == (2, 1)
    assert result.to_pandas()["x"].tolist() == [1, 2, 3]


IDS = [st.integers(0, 9), st.integers(-(2**63), 2**63 - 1), st.text("abé", max_size=2)]
IDS.append(st.tuples(IDS[2], IDS[0]))


@pytest.mark.slow
@given(st.sampled_from(IDS).flatmap(lambda ids: st.lists(st.lists(ids), min_size=1, max_size=4)))
def test_selection_equals_the_rule_spelled_out(ranks):
    rows = [(one, at, rank) for rank, ids in enumerate(ranks) for at, one in enumerate(ids)]
    first = {}
    for row in sorted(range(len(rows)), key=rows.__getitem__):
        first.setdefault(rows[row][0], row)
    ids = [
        dict(zip("01", one, strict=True)) if isinstance(one, tuple) else one for one, _, _ in rows
    ]
    selection = select_rows(pa.array(ids), None, np.cumsum([0, *map(len, ranks)]))
    assert selection.kept.tolist() == list(first.values())
    assert sorted([*selection.kept, *selection.dropped]) == list(range(len(rows)))
    assert selection.originals.tolist() == [first[rows[row][0]] for row in selection.dropped]


@pytest.mark.parametrize("shuffled", [False, True])
def test_predictions_larger_than_the_window_come_out_in_order(root, monkeypatch, shuffled):
    monkeypatch.setattr(take, "WINDOW_BYTES", 40_000)
    monkeypatch.setattr(predictions, "_ROW_GROUP_BYTES", 15_000)
    spills, fill = [], take._spill
    monkeypatch.setattr(take, "_spill", lambda *a: spills.append(1) or fill(*a))
    rng = np.random.default_rng(0)
    columns = {"x": rng.random((1001, 50)), "text": [str(n) for n in range(1001)]}
    order = rng.permutation(1001) if shuffled else np.arange(1001)
    write_ranks(root, share_out(columns, order, 2, 20), size=1001, buffer_bytes=30_000)
    frame = only_result(root).to_pandas()
    np.testing.assert_array_equal(np.stack(frame["x"]), columns["x"])
    assert frame["text"].tolist() == columns["text"]
    assert len(spills) == shuffled


def test_a_subset_for_each_rank_is_not_taken_for_padding(root):
    losses = np.random.default_rng(0).random((4, 30))
    write_ranks(root, [[(range(30), {"loss": share})] for share in losses], size=30)
    assert "--repeats first" in failure_of(root)


@pytest.mark.parametrize(
    ("first", "second"), [([1.0, -1e9], [2.0, -1e9]), ([np.inf], [1.0]), ([1, 2], [1, 2, 3, 4])]
)
def test_differences_that_could_hide(root, first, second):
    write_ranks(root, [[([0], {"x": [first]})], [([0], {"x": [second]})]], size=1)
    assert "1 repeated row differs" in only_result(root).notes["repeats"]
