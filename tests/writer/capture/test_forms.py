"""Columns in the forms that people hold them in are taken, or refused with the true cause."""

import array
import collections
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from scipy import sparse
from torch.utils.data import default_collate

from tests.support.jobs import evaluate, only_result, write_ranks
from writer import InputError, Mean, WriteError, Writer
from writer.format import limits


def log_once(root, index, task=None, **columns):
    write_ranks(root, [[(index, columns)]], size=len(index), task=task)
    return only_result(root)


def stored(result, column="x"):
    return pq.read_table(result.predictions)[column].to_pylist()


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(
    ("make", "fix"),
    [(str, "[list(one) for one in zip(*values)]"), (int, "torch.stack(values, 1)")],
)
def test_a_list_that_default_collate_transposed(root, size, make, fix):
    samples = [[make(n), make(n + 10)] for n in range(size)]
    values = default_collate(samples)
    with pytest.raises(InputError, match="collate") as said:
        log_once(root / "slip", range(size), x=values)
    assert fix in str(said.value)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert stored(log_once(root / "fixed", range(size), x=eval(fix))) == samples


def test_a_square_multilabel_target_is_right_or_refused(root):
    labels = [[1, 1, 0], [0, 1, 1], [0, 0, 1]]
    scores = {"task": "multilabel", "probs": torch.tensor(labels).float()}
    with pytest.raises(InputError, match=r"torch.stack\(values, 1\).*tuple\(values\)"):
        log_once(root / "slip", range(3), **scores, target=default_collate(labels))
    rows = torch.stack(default_collate(labels), 1)
    for at, target in enumerate([rows, list(rows), tuple(map(torch.tensor, labels))]):
        result = log_once(root / str(at), range(3), **scores, target=target)
        assert result.metrics["f1_macro"] == 1


def test_collated_ids_of_two_strings_are_refused(root):
    with pytest.raises(InputError, match="'index' is a list of 2 by 2"):
        log_once(root, default_collate([["q1", "d1"], ["q2", "d2"]]), x=[1, 2])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", [list, pd.MultiIndex.from_tuples])
@pytest.mark.parametrize("ids", [[("q1", "d1"), ("q2", "d17")], [("1", "184"), ("1", "29")]])
def test_two_right_ids_of_two_strings_are_taken(root, form, ids):
    result = log_once(root, form(ids), x=[1, 2])
    assert [tuple(one.values()) for one in stored(result, "index")] == ids


@pytest.mark.filterwarnings("error")
def test_a_later_square_batch_is_taken(root):
    batches = [(ids, {"x": [("a", "b")] * len(ids)}) for ids in ([0, 1, 2], [3, 4])]
    write_ranks(root, [batches], size=5)
    assert stored(only_result(root)) == [["a", "b"]] * 5


@pytest.mark.slow
def test_a_model_output_stands_for_its_logits(root):
    from transformers.modeling_outputs import SequenceClassifierOutput

    output = SequenceClassifierOutput(loss=torch.tensor(0.3), logits=torch.eye(2) * 3)
    assert log_once(root, [0, 1], logits=output, target=[0, 0]).metrics["accuracy"] == 0.5


def test_other_outputs_that_hold_logits(root):
    output = collections.namedtuple("Output", "logits aux_logits")(torch.eye(2) * 3, None)
    assert log_once(root / "a", [0, 1], logits=output, target=[0, 0]).metrics["accuracy"] == 0.5
    result = log_once(root / "b", [0, 1], logits={"out": torch.eye(2)}, target=[0, 0])
    assert "'logits' was a dict, with the keys 'out'" in result.notes["task"]


@pytest.mark.parametrize(
    "form",
    [
        lambda values: pd.Series(values, index=[7, 3]),
        lambda values: np.array(values, object),
        lambda values: dict(enumerate(values)).values(),
        collections.deque,
        collections.UserList,
    ],
)
def test_any_sequence_of_dicts_as_relevance(root, form):
    columns = {"ids": [["a", "b"], ["c", "d"]], "scores": [[2.0, 1.0]] * 2}
    relevance = [{"a": 1}, {"d": 2, "e": 1}]
    as_list = log_once(root / "list", [0, 1], **columns, relevance=relevance)
    result = log_once(root / "other", form([0, 1]), **columns, relevance=form(relevance))
    assert result.metrics == as_list.metrics != {}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (array.array("d", [1, 2]), [1, 2]),
        (pa.chunked_array([["a"], [None]]), ["a", None]),
        (pd.Series(["a", np.nan]), ["a", None]),
        (pd.Series([True, pd.NA], dtype="boolean"), [True, None]),
        (pd.Categorical(["b", "a"]), ["b", "a"]),
        (pd.MultiIndex.from_tuples([(1, 2), (3, 4)]), [[1, 2], [3, 4]]),
        (pa.array([[0.5], None], pa.list_(pa.float32())), [[0.5], None]),
        (sparse.csr_array(np.eye(2)), [[1, 0], [0, 1]]),
        ([collections.deque([1]), collections.deque([2, 3])], [[1], [2, 3]]),
    ],
)
def test_other_sequences(root, values, expected):
    assert stored(log_once(root, [0, 1], x=values)) == expected


@pytest.mark.parametrize("dtype", ["Int64", "int64[pyarrow]", "category"])
def test_pandas_integers_stay_integers_beside_a_missing_one(root, dtype):
    values = [1, 2, 2**60 + 1, None]
    series = pd.Series(values, dtype=object).astype(dtype)
    write_ranks(root, [[([n, n + 1], {"x": series[n : n + 2]}) for n in (0, 2)]], size=4)
    assert stored(only_result(root)) == values


@pytest.mark.parametrize(
    "probs",
    [
        pa.array([1, 0], pa.float32()),
        pa.chunked_array([[[0, 1]], [[1, 0]]], pa.list_(pa.float32())),
        pa.array([[0, 1], [1, 0]], pa.list_(pa.float32(), 2)),
    ],
)
def test_arrow_floats_keep_their_width(root, probs):
    loss = log_once(root, [0, 1], probs=probs, target=[0, 1]).metrics["log_loss"]
    assert loss == pytest.approx(-np.log(np.finfo(np.float32).eps))


@pytest.mark.parametrize(
    "form",
    [
        lambda ids: ids,
        lambda ids: ids.tolist(),
        lambda ids: ids[:, None],
        lambda ids: [(one, "a") for one in ids],
        lambda ids: list(torch.from_numpy(ids)),
        list,
        pd.Series,
        pa.array,
        torch.from_numpy,
    ],
)
def test_an_id_of_two_to_the_63(root, form):
    with Writer(root, size=1) as writer:
        writer.log(form(np.array([2**63 - 1], np.uint64)), x=torch.ones(1))
        with pytest.raises(InputError, match=r"index must hold .* Log (them as|a) string"):
            writer.log(form(np.array([2**63], np.uint64)), x=torch.ones(1))
    assert only_result(root).samples == 1


def test_values_that_cannot_be_encoded_do_not_blame_the_disk(root):
    with pytest.raises(WriteError, match=r"encode column 'x'.*not in range") as failure:
        log_once(root, [0, 1], x=[{"hash": np.array(2**63, np.uint64)}, {"hash": -1}])
    assert "permissions" not in str(failure.value)


@pytest.mark.parametrize("squeezed", ["index", "logits", "target"])
def test_a_last_batch_that_was_squeezed(root, squeezed):
    batch = {"index": torch.tensor([0]), "logits": torch.ones(1, 3), "target": torch.tensor([0])}
    with pytest.raises(InputError, match=r"\.squeeze\(\) dropped"), Writer(root, size=1) as writer:
        writer.log(**{**batch, squeezed: batch[squeezed].squeeze()})


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": dict.fromkeys(range(10_001), np.ones(1))}, "over 10,000 columns"),
        ({"logits": np.zeros((1, 2**24 + 1), bool)}, "over 16,777,216 classes"),
        ({"": {"pred": [1], "target": [1]}}, "a head with no name"),
        ({"\ud800": [1]}, "a name that Parquet cannot store"),
        ({"age": {"pred": [1], "target": [1], "weight": ["kg"]}}, "'age/weight' is reserved"),
        ({"age": {"pred": [1], "target": [1], "weight": Mean(1)}}, "'age/weight' is reserved"),
    ],
)
def test_what_the_aggregator_could_not_read_is_refused_in_log(root, columns, message):
    with pytest.raises(InputError, match=message):
        log_once(root, [0], **columns)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.zeros((2, 501), bool), "values in one batch"),
        ([{"masks": np.zeros(501, bool)}] * 2, "values in one batch"),
        (np.zeros((2, 200)), "bytes for one sample"),
    ],
)
def test_a_batch_too_large_for_32_bit_offsets(root, monkeypatch, values, message):
    monkeypatch.setattr(limits, "MAX_BATCH_VALUES", 1000)
    monkeypatch.setattr(limits, "MAX_SAMPLE_BYTES", 1000)
    with pytest.raises(InputError, match=message):
        log_once(root, [0, 1], x=values)


@pytest.mark.parametrize("name", ["", "a\0b", "a.b(c"])
def test_an_odd_name_is_stored(root, name):
    assert stored(log_once(root, [0], **{name: [0.5]}), name) == [0.5]


@pytest.mark.slow
def test_ever_new_keys_are_refused_with_the_fix(root):
    dicts = [{f"{n}.{k}": 0.5 for k in range(600)} for n in range(2)]
    with pytest.raises(InputError, match=r"over 1,000 different keys.*'keys': list\(d\)"):
        evaluate(root / "a", {"x": dicts}, batch_size=1)
    pairs = [{"keys": list(d), "values": list(d.values())} for d in dicts]
    assert stored(evaluate(root / "b", {"x": pairs}, batch_size=1)) == pairs
    # Each rank is within the limit, so the aggregator takes them together.
    rows = stored(evaluate(root / "c", {"x": dicts}, world_size=2))
    assert [{k: v for k, v in row.items() if v} for row in rows] == dicts


@pytest.mark.slow
@pytest.mark.parametrize("nest", [lambda one: one, lambda one: [one]], ids=["dict", "list"])
def test_absent_keys_count_towards_a_shard_size(root, nest):
    dicts = [nest({n // 100: 0.5}) for n in range(5000)]
    evaluate(root, {"x": dicts}, batch_size=100, buffer_bytes=8 << 20)
    shards = [pq.read_table(file) for file in root.rglob("rank-*.parquet")]
    assert sum(map(len, shards)) == 5000
    assert max(shard.nbytes for shard in shards) < 2 * (8 << 20) // 32
