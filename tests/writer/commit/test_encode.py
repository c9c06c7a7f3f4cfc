import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.jobs import only_result, write_ranks


@pytest.mark.parametrize(
    ("logged", "values", "stored"),
    [
        ("int64", [0, 255], "uint8"),
        ("int64", [-128, 127], "int8"),
        ("int64", [-1, 255], "int16"),
        ("int64", [0, 65535], "uint16"),
        ("int64", [-1, 2**31 - 1], "int32"),
        ("int64", [0, 2**31], "int64"),
        ("int16", [0, 256], "int16"),
        ("uint32", [0, 2**31 - 1], "uint32"),
        ("uint64", [0, 2**31 - 1], "int32"),
        ("uint64", [0, 2**64 - 1], "uint64"),
    ],
)
def test_integer_tensors_are_stored_narrow_and_read_as_logged(root, logged, values, stored):
    maps = [np.array([[one]], logged) for one in (values, [1, 2])]
    write_ranks(root, [[([rank], {"map": maps[rank]})] for rank in range(2)], size=2)
    (shard,) = root.rglob("rank-00000*.parquet")
    assert pq.read_schema(shard).field("map").metadata[b"gatherless.dtype"].decode() == stored
    merged = pq.read_table(only_result(root).predictions)["map"]
    assert merged.type.value_type.value_type == pa.type_for_alias(logged)
    assert merged.to_pylist() == [[values], [[1, 2]]]
