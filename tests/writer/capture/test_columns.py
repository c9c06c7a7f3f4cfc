"""Whatever is logged reads back unchanged, under its id."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.jobs import evaluate, only_result, write_ranks
from writer import Writer

DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"]
DTYPES += ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"]


def read_back(result, column="x"):
    assert result.error is None
    return pq.read_table(result.predictions)[column].to_pylist()


def round_trip(root, *batches):
    """Each batch goes to a rank of its own, and then all go to one. Both must read back alike."""
    ends = np.cumsum([len(batch) for batch in batches])
    logs = [(range(end - len(x), end), {"x": x}) for end, x in zip(ends, batches, strict=True)]
    write_ranks(root / "apart", [[log] for log in logs], size=ends[-1])
    write_ranks(root / "together", [logs], size=ends[-1])
    values = read_back(only_result(root / "together"))
    assert read_back(only_result(root / "apart")) == values
    return values


@pytest.mark.parametrize("shape", [(6,), (3, 2), (2, 1, 3)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(root, dtype, shape):
    tensor = torch.tensor([0, 1.0078125, 2.5, 3, 100, 127]).reshape(shape).to(getattr(torch, dtype))
    assert round_trip(root, tensor, tensor[:1]) == tensor.tolist() + tensor[:1].tolist()


MATRIX = torch.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(MATRIX.clone().requires_grad_() * 1, id="with-grad"),
        pytest.param(MATRIX.T.contiguous().T, id="column-major"),
        pytest.param(MATRIX.T.contiguous().T.bfloat16(), id="column-major-bfloat16"),
        pytest.param(MATRIX.to_sparse(), id="sparse"),
        pytest.param(MATRIX.numpy().astype(">f4"), id="big-endian"),
        pytest.param(np.asfortranarray(MATRIX.numpy()), id="fortran"),
        pytest.param(list(MATRIX), id="list-of-tensors"),
        pytest.param([list(row) for row in MATRIX], id="lists-of-0d-tensors"),
        pytest.param(MATRIX.tolist(), id="nested-lists"),
        pytest.param(pd.Series(MATRIX.tolist()), id="series"),
        pytest.param(torch.nested.nested_tensor(list(MATRIX), layout=torch.jagged), id="nested"),
    ],
)
def test_every_form_of_a_matrix(root, values):
    write_ranks(root, [[([0, 1], {"x": values})]], size=2)
    assert read_back(only_result(root)) == MATRIX.tolist()


def test_complex_numbers_become_pairs(root):
    assert round_trip(root, torch.tensor([1 + 2j]).conj()) == [[1, -2]]


def test_ragged_tensors(root):
    boxes = [torch.rand(1, 4), torch.rand(3, 4), torch.zeros(0, 4), torch.tensor([])]
    assert round_trip(root, boxes[:2], boxes[2:3], boxes[3:]) == [one.tolist() for one in boxes]


def test_batches_padded_to_different_lengths(root):
    short, long = torch.rand(2, 3, 2).bfloat16(), torch.rand(1, 5, 2).bfloat16()
    assert round_trip(root, short, long) == short.tolist() + long.tolist()


def test_strings_and_bytes(root):
    texts = ["a b\nc", "", "кот 🐈", "nul\0", None]
    assert round_trip(root / "text", texts, np.array(["x", "yz"])) == [*texts, "x", "yz"]
    assert round_trip(root / "bytes", [b"\xff\0"], [None]) == [b"\xff\0", None]


def test_python_ints_stand_for_floats(root):
    assert round_trip(root, [0, 1], [0.5, 1], [torch.tensor(0.25), 2.0]) == [0, 1, 0.5, 1, 0.25, 2]


def test_per_sample_dicts(root):
    first = [{"doc": "x", "page": 1, "boxes": torch.ones(1, 2), "deep": {"tags": []}}]
    second = [{"page": 2.5, "boxes": [], "deep": {"tags": ["a"]}, 7: True}, None]
    assert round_trip(root, first, second) == [
        {"doc": "x", "page": 1, "boxes": [[1, 1]], "deep": {"tags": []}, "7": None},
        {"doc": None, "page": 2.5, "boxes": [], "deep": {"tags": ["a"]}, "7": True},
        None,
    ]


def json_like(depth):
    """A strategy for values of one type, itself drawn."""
    leaves = st.sampled_from([st.integers(-(2**63), 2**63 - 1), st.text(max_size=3), st.booleans()])
    if not depth:
        return leaves
    inner = json_like(depth - 1).map(lambda values: st.none() | values)
    lists = inner.map(lambda values: st.lists(values, max_size=3))
    dicts = st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(st.fixed_dictionaries)
    return leaves | lists | dicts


@pytest.mark.slow
@settings(max_examples=60)
@given(
    json_like(3).flatmap(
        lambda v: st.lists(st.lists(v, min_size=1, max_size=3), min_size=1, max_size=3)
    )
)
def test_any_nesting(tmp_path_factory, batches):
    expected = [value for batch in batches for value in batch]
    assert round_trip(tmp_path_factory.mktemp("any"), *batches) == expected


def test_nested_dicts_become_columns(root):
    result = evaluate(root, {"loss": {"box": [1.0], "mask": {"a.b": np.ones((1, 2))}}})
    assert list(result.to_pandas()) == ["index", "loss/box", "loss/mask/a.b"]


def test_log_copies(root):
    index, tensor, array, extra = torch.tensor([0]), torch.zeros(1, 2), np.zeros(1), [{"a": [0]}]
    with Writer(root, size=2) as writer:
        for _ in range(2):
            writer.log(index, x=tensor, array=array, extra=extra, ragged=[tensor[0]])
            for buffer in (index, tensor, array):
                buffer += 1
            extra[0]["a"][0] += 1
    result = only_result(root)
    assert read_back(result) == read_back(result, "ragged") == [[0, 0], [1, 1]]
    assert read_back(result, "array") == [0, 1]
    assert read_back(result, "extra") == [{"a": [0]}, {"a": [1]}]


@pytest.mark.parametrize(
    ("logged", "ordered"),
    [
        (torch.tensor([10, 2, 7], dtype=torch.int32), [2, 7, 10]),
        ([10**18, -5, 3], [-5, 3, 10**18]),
        (list(torch.tensor([10, 2, 7])), [2, 7, 10]),
        (("b", "a10", "a2"), ["a10", "a2", "b"]),
        ([("v", 10), ("u", 3), ("v", 9)], [("u", 3), ("v", 9), ("v", 10)]),
        (
            list(zip(["v", "u", "v"], torch.tensor([10, 3, 9]), strict=True)),
            [("u", 3), ("v", 9), ("v", 10)],
        ),
        (torch.tensor([[1, 10], [0, 3], [1, 9]]), [(0, 3), (1, 9), (1, 10)]),
    ],
)
def test_kinds_of_ids(root, logged, ordered):
    write_ranks(root, [[(logged, {"x": ["last", "first", "middle"]})]] * 2, size=3)
    result = only_result(root)
    frame = result.to_pandas()
    assert frame["index"].tolist() == ordered
    assert frame["x"].tolist() == ["first", "middle", "last"]
    assert result.duplicates == 3


def test_one_reference_or_several(root):
    batches = [
        ([0], {"target": ["a"]}),
        ([1, 2], {"target": ["b", ("c", "d")]}),
        ([3], {"target": ["e"]}),
    ]
    for name, ranks in {"apart": [[batch] for batch in batches], "together": [batches]}.items():
        write_ranks(root / name, ranks, size=4)
        assert read_back(only_result(root / name), "target") == [["a"], ["b"], ["c", "d"], ["e"]]
