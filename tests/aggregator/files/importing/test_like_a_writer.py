"""An import equals the same rows through a Writer."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.aggregator.files.importing.files import columns_of, save
from tests.support.jobs import only_result, write_ranks
from tests.support.processes import cli

BOX = {"boxes": [[0.0, 0.0, 2.0, 2.0]], "labels": [1]}
MASKS = {"masks": [{"size": [2, 2], "counts": [1, 3]}]}
CASES = {
    "scores": {
        "id": [2, 0, 1, 0],
        "logits": [[0.1, 2.0], [3.0, 1.0], [0.5, 0.25], [3.0, 1.0]],
        "target": [1, 0, 1, 0],
    },
    "choices": {"id": [0, 1, 2], "logits": [[0.1, 2.0], [3, 1], [1, 2, 3.5]], "target": [1, 1, 2]},
    "text": {
        "id": ["007", "7", "NA"],
        "pred": ["a b", 'кот, "x"\ny', ""],
        "target": [["a b", "c"], ["x"], ["z"]],
        "usage": [{"in": {"tokens": 3}}, {"in": {"tokens": 4}}, {"in": {"tokens": 5}}],
    },
    "draws": {"id": ["p", "p", "q", "q"], "draw": [0, 1, 1, 0], "correct": [True, *[False] * 3]},
    "tags": {
        "id": [0, 1, 2],
        "pred": [[], ["O"], ["B-X", "O"]],
        "target": [[], ["O"], ["B-X"] * 2],
    },
    "masks": {
        "id": [0, 1, 2],
        "pred": [{**BOX, **MASKS, "scores": [0.5]}] * 3,
        "target": [{**BOX, **MASKS}] * 3,
    },
    "heads": {"id": [0, 1, 2], "age/pred": [1.5, 2.5, 4.0], "age/target": [1.0, 2.0, 3.5]},
}
ONLY_IN_JSON = {
    "retrieval": {
        "id": [["a", 1], ["a", 2], ["b", 1]],
        "ids": [["d1", "d2"]] * 3,
        "scores": [[2.0, 1.0]] * 3,
        "relevance": [{"d2": 1}, {"d1": 2, "d9": 1}, {"d3": 1}],
    },
    "late types": {
        "id": [0, 1, 2],
        "pred": [1, 2, 2.5],
        "target": [1, 2, 3.5],
        "note": [None, None, "late"],
        "extra": [{}, {"a": 1}, {"b": [0.5]}],
    },
    "references": {"id": [0, 1, 2], "pred": ["a", "b", "c"], "target": ["a", "x", ["b", "c"]]},
}
PAIRS = [*product(CASES, ("jsonl", "csv", "parquet")), *product(ONLY_IN_JSON, ["jsonl"])]
QUICK = [("scores", "csv"), ("draws", "parquet"), ("late types", "jsonl")]


def outcome(root):
    result = only_result(root)
    assert result.state == "complete", result.error
    layout = json.loads(Path(result.path, "rank-00000.marker.json").read_text())["layout"]
    fields = ("samples", "duplicates", "coverage", "tasks", "metrics", "notes", "tables")
    return layout, columns_of(result), {field: getattr(result, field) for field in fields}


@pytest.mark.parametrize(
    ("case", "ending"),
    [pytest.param(*one, marks=[pytest.mark.slow] * (one not in QUICK)) for one in PAIRS],
)
def test_same_layout_rows_and_metrics(tmp_path, case, ending):
    columns = dict({**CASES, **ONLY_IN_JSON}[case])
    records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    ids = columns.pop("id")
    size = len(set(map(str, ids)))
    write_ranks(tmp_path / "logged", [[(ids, columns)]], size=size)
    file = save(tmp_path / f"in.{ending}", records)
    done = cli("import", file, "--into", tmp_path / "imported", "--id", "id", "--size", size)
    assert done.returncode == 0, done.stderr
    found, expected = outcome(tmp_path / "imported"), outcome(tmp_path / "logged")
    assert found[1:] == expected[1:]
    assert found[2]["metrics"]
    # Parquet's numbers have a width, and Python's have none.
    assert json.dumps(found[0]).replace("64", "") == json.dumps(expected[0]).replace("64", "")
    assert ending == "parquet" or found[0] == expected[0]


@pytest.mark.slow
def test_a_pandas_index_that_parquet_holds_as_a_range_is_a_column(root, tmp_path):
    frame = pd.DataFrame({"x": list("abcde")}, pd.RangeIndex(10, 20, 2, name="id"))
    frame.to_parquet(tmp_path / "in.parquet")
    assert pq.read_schema(tmp_path / "in.parquet").names == ["x"]
    cli("import", tmp_path / "in.parquet", "--into", root, "--id", "id")
    assert columns_of(only_result(root)) == {"index": list(frame.index), "x": list("abcde")}


@pytest.mark.slow
def test_parquet_keeps_dtypes_and_an_export_comes_back(root, tmp_path):
    logits = np.arange(6, dtype=np.float32).reshape(3, 2) / 3
    table = {
        "q": pa.array(["a", "a", "b"]).dictionary_encode(),
        "n": pa.array([1, 2, 1], pa.int32()),
        "logits": pa.FixedSizeListArray.from_arrays(logits.ravel(), 2),
        "target": pa.array([0, 1, 1], pa.uint8()),
        "day": pa.array([0, 1, None], pa.date32()),
    }
    pq.write_table(pa.table(table), tmp_path / "in.parquet")
    cli("import", tmp_path / "in.parquet", "--into", root, "--id", "q", "--id", "n")
    result = only_result(root)
    np.testing.assert_array_equal(result.array("logits"), logits, strict=True)
    assert result.array("target").dtype == np.uint8
    assert columns_of(result)["day"] == ["1970-01-01", "1970-01-02", None]
    for name in ("out.parquet", "out.jsonl"):
        cli("export", root, "-o", tmp_path / name)
        cli("import", tmp_path / name, "--into", tmp_path / f"{name}.root", "--id", "index")
        assert columns_of(only_result(tmp_path / f"{name}.root")) == columns_of(result)


def test_files_of_several_formats_and_columns(root, tmp_path):
    parts = [
        save(tmp_path / "a.jsonl", [{"id": 0, "x": 1}]),
        save(tmp_path / "b.parquet", [{"id": 1, "x": 0.5, "y": "new"}]),
        save(tmp_path / "c.csv", [{"id": 2, "x": 3}]),
    ]
    cli("import", *parts, "--into", root, "--id", "id")
    expected = {"index": [0, 1, 2], "x": [1, 0.5, 3], "y": [None, "new", None]}
    assert columns_of(only_result(root)) == expected


def test_a_tensor_in_parquet_keeps_its_shape(root, tmp_path):
    maps = np.arange(18, dtype=np.float32).reshape(3, 2, 3)
    table = {"id": [0, 1, 2], "x": pa.FixedShapeTensorArray.from_numpy_ndarray(maps)}
    pq.write_table(pa.table(table), tmp_path / "in.parquet")
    cli("import", tmp_path / "in.parquet", "--into", root, "--id", "id")
    np.testing.assert_array_equal(only_result(root).array("x"), maps, strict=True)
