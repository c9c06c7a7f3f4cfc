"""`result.array` and a `.npy` export give back what was logged."""

import numpy as np
import pytest
import torch

from tests.support.jobs import only_result, share_out, write_ranks
from tests.support.processes import cli
from writer import Mean, Writer
from writer.errors import InputError
from writer.format import column_arrays

RANDOM = np.random.default_rng(0)
REGULAR = {
    "pred": RANDOM.normal(size=(5, 2, 3)).astype(np.float32),
    "half": RANDOM.normal(size=(5, 2)).astype(np.float16),
    "bytes8": RANDOM.integers(256, size=(5, 1), dtype=np.uint8),
    "large": np.array([2**64 - 1, 3, 1, 4, 0], np.uint64),
    "flag": np.array([[True, False]] * 5),
    "loss/box": np.array([np.nan, 1, 2, -np.inf, 4]),
    "nothing": np.zeros((5, 0), np.int16),
}
BRAIN = torch.arange(10).reshape(5, 2).div(3).bfloat16()
BOXES = [RANDOM.normal(size=(count, 4)).astype(np.float32) for count in (0, 2, 2, 1, 0)]
TEXTS = ["", "кот", "a\nb", "long " * 9, "😀"]
OTHERS = {
    "brain": BRAIN,
    "text": TEXTS,
    "ends_in_nul": ["a\0"] * 5,
    "found": [{"boxes": one, "size": np.float16([1, 2])} for one in BOXES],
    "cars": [[{"xy": [at, 0.5]}] * at for at in range(5)],
    "uneven": [[[1], [2, 3]]] * 5,
    "gap": [[1], [2], [3], [None], [4]],
    "target": [{"labels": [1], "masks": np.ones((1, 2, 2), bool)}] * 5,
}


@pytest.fixture(autouse=True)
def _a_row_a_block(monkeypatch):
    monkeypatch.setattr(column_arrays, "_BATCH_BYTES", 1)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    root = tmp_path_factory.mktemp("evals")
    ranks = share_out({**REGULAR, **OTHERS}, np.array([3, 0, 4, 2, 1]), 2, 2)
    ranks = [[(ids, {**one, "mean": Mean(1.0)}) for ids, one in rank] for rank in ranks]
    write_ranks(root, ranks, size=5, task="none")
    return only_result(root)


def exported(result, folder, *flags):
    done = cli("export", result.path, "-o", folder / "out.npy", *flags)
    assert done.returncode == 0, done.stderr
    return np.load(folder / "out.npy", allow_pickle=False)


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


def test_shape_and_dtype(result, tmp_path):
    derived = {"brain": BRAIN.float().numpy(), "found/size": np.float16([[1, 2]] * 5)}
    for name, expected in {**REGULAR, **derived, "index": np.arange(5)}.items():
        assert_same(result.array(name), expected)
        assert_same(exported(result, tmp_path, "--column", name), expected)
    assert result.array("pred").flags.writeable


def test_text_and_order(result, tmp_path):
    order = np.argsort(REGULAR["large"])
    assert result.array("text").tolist() == TEXTS
    assert result.array("ends_in_nul").tolist() == OTHERS["ends_in_nul"]
    assert_same(exported(result, tmp_path, "--order-by", "large"), REGULAR["pred"][order])
    texts = exported(result, tmp_path, "--order-by", "large", "--column", "text")
    assert_same(texts, np.array(TEXTS)[order])


def test_ragged(result):
    for found, expected in zip(result.array("found/boxes"), BOXES, strict=True):
        assert_same(found, expected)
    assert [one.shape for one in result.array("cars/xy")] == [(at, 2) for at in range(5)]
    assert [one.tolist() for one in result.array("uneven")[4]] == [[1], [2, 3]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message", "only_in_a_file"),
    [
        ("gap", "None for id 3", False),
        ("found", "name one of 'found/boxes', 'found/size'", False),
        ("target/masks", "run-length encoded", False),
        ("mean", "for whole batches", False),
        ("prd", "There are 'index', 'pred'", False),
        ("found/boxes", "holds one shape", True),
        ("ends_in_nul", "ends in NUL", True),
    ],
)
def test_says_why_it_cannot(result, tmp_path, name, message, only_in_a_file):
    done = cli("export", result.path, "-o", tmp_path / "out.npy", "--column", name)
    assert (done.returncode, message in done.stderr, list(tmp_path.iterdir())) == (2, True, [])
    if not only_in_a_file:
        with pytest.raises(InputError, match=message):
            result.array(name)


def test_tuple_ids(root):
    write_ranks(root, [[([["b", 1], ["a", 2]], {})]], size=2)
    result = only_result(root)
    assert result.array("index").tolist() == [["a", 2], ["b", 1]]
    assert_same(result.array("index/1"), np.array([2, 1]))


def test_no_samples(root, tmp_path):
    write_ranks(root, [[]], size=0)
    result = only_result(root)
    assert_same(exported(result, tmp_path, "--column", "index"), np.zeros(0, np.int64))
    with pytest.raises(InputError, match="has no samples"):
        result.array("pred")


def test_a_resumable_evaluation_keeps_float16(root):
    with Writer(root, size=5, resume="key") as writer:
        writer.log(range(5), half=REGULAR["half"])
    assert_same(only_result(root).array("half"), REGULAR["half"])
