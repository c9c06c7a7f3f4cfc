"""Reads the files as docs/format.md specifies them, with none of our code."""

import hashlib
import json
import math
import shutil
import struct
import zlib

import duckdb
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch

from tests.support.jobs import only_result, write_ranks
from tests.support.processes import REPOSITORY
from writer import Mean

LOGITS = torch.tensor([[0.5, -1.0], [131072.0, 1.0078125], [3.0, 4.0]])


@pytest.fixture
def attempt(root):
    def batch(ids):
        columns = {"logits": LOGITS[ids].bfloat16(), "target": [one % 2 for one in ids]}
        return ids, {**columns, "extra": [{"doc": f"d{one}"} for one in ids], "loss": Mean(0.25)}

    write_ranks(root, [[batch([0]), batch([2])], [batch([1, 0])]], size=3, step=5)
    return root / "eval" / "5" / "a"


def read_record(path, version=3):
    data = path.read_bytes()
    record = json.loads(data)
    assert record["format"] == version
    assert record["crc32"] == f"{zlib.crc32(data.split(bytes([10]), 1)[1]):08x}"
    return record


def read_shard(path, listed):
    data = path.read_bytes()
    assert (len(data), f"{zlib.crc32(data):08x}") == (listed["bytes"], listed["crc32"])
    table = pq.read_table(path)
    assert sum(json.loads(table.schema.metadata[b"gatherless.batch_rows"])) == listed["rows"]
    metadata = table.field("logits").metadata
    assert metadata[b"gatherless.dtype"] == b"bfloat16"
    count = math.prod(json.loads(metadata[b"gatherless.shape"]))
    for row in table.to_pylist():
        widened = struct.pack(
            f"<{count}I", *(b << 16 for b in struct.unpack(f"<{count}H", row["logits"]))
        )
        yield {**row, "logits": list(struct.unpack(f"<{count}f", widened))}


def test_plain_pyarrow_and_json_rebuild_the_evaluation(attempt):
    assert read_record(attempt / "attempt.json")["launch"] == "a"
    world_size = read_record(attempt / "rank-00000.marker.json")["world_size"]
    copies = []
    for rank in range(world_size):
        marker = read_record(attempt / f"rank-{rank:05d}.marker.json")
        assert marker["layout"] == {
            "index": "int64",
            "columns": {
                "logits": {"list": "bfloat16"},
                "target": "int",
                "extra": {"struct": {"doc": "string"}},
            },
            "batch_values": {"loss": "mean"},
            "classes": {"logits": 2},
            "tasks": {"": "classification"},
            "slicing": None,
        }
        rows = [row for one in marker["shards"] for row in read_shard(attempt / one["file"], one)]
        copies += [(position, rank, row) for position, row in enumerate(rows)]
    kept = {row["index"]: row for _, _, row in sorted(copies, key=lambda c: c[:2], reverse=True)}
    assert len(kept) == marker["size"]
    assert [kept[index]["logits"] for index in range(3)] == LOGITS.tolist()
    assert (kept[1]["extra"], kept[1]["loss"]) == ({"doc": "d1"}, {"value": 0.25, "weight": 2})


@pytest.mark.parametrize(
    ("version", "place", "column"),
    [(1, "val%2Fclips/2/a", "text"), (2, "eval/3/a", "score"), (3, "eval/3/a", "pred")],
)
def test_the_same_steps_read_every_stored_version(root, version, place, column):
    attempt = shutil.copytree(REPOSITORY / f"tests/stored/v{version}" / place, root / place)
    markers = [read_record(file, version) for file in sorted(attempt.glob("rank-*.marker.json"))]
    assert [marker["rank"] for marker in markers] == list(range(markers[0]["world_size"]))
    copies = []
    for marker in markers:
        rows = []
        for shard in marker["shards"]:
            file = attempt / shard["file"]
            assert f"{zlib.crc32(file.read_bytes()):08x}" == shard["crc32"]
            rows += pq.read_table(file).to_pylist()
        copies += [(position, marker["rank"], row) for position, row in enumerate(rows)]
    kept = {}
    for _, _, row in sorted(copies, key=lambda copy: copy[:2]):
        index = tuple(row["index"].values()) if isinstance(row["index"], dict) else row["index"]
        kept.setdefault((index, row.get("draw")), row[column])
    assert len({index for index, _ in kept}) == markers[0]["size"]
    merged = pq.read_table(only_result(root).predictions)
    assert [kept[key] for key in sorted(kept)] == merged[column].to_pylist()
    lines = [" ".join([m["nonce"], *(s["crc32"] for s in m["shards"])]) + "\n" for m in markers]
    digest = hashlib.sha256("".join(lines).encode()).hexdigest()[:32]
    assert read_record(attempt / "metrics.json")["markers_digest"] == digest


def test_other_engines_read_the_results(attempt):
    path = only_result(attempt).predictions
    assert read_record(attempt / "metrics.json")["metrics"]["accuracy"] == 1 / 3
    assert list(pd.read_parquet(path)) == ["index", "logits", "target", "extra"]
    rows = duckdb.execute("select index, logits, extra.doc from read_parquet(?)", [path]).fetchall()
    assert rows == [(index, logits, f"d{index}") for index, logits in enumerate(LOGITS.tolist())]


@pytest.mark.parametrize("version", [2, 3])
def test_plain_pyarrow_and_json_rebuild_a_resumable_evaluation(version):
    key = json.dumps({"checkpoint": "c.pt", "temperature": 0.7}, separators=(",", ":"))
    name = f"resume-{hashlib.sha256(key.encode()).hexdigest()[:20]}"
    attempt = REPOSITORY / f"tests/stored/v{version}/eval/0" / name
    seal, kept = read_record(attempt / "seal.json", version), {}
    draws = seal["terms"]["draws"] or 1
    for worker in seal["workers"]:
        ours = {}
        for shard in worker["shards"]:
            file = attempt / shard["file"]
            assert f"{zlib.crc32(file.read_bytes()):08x}" == shard["crc32"]
            for row in pq.read_table(file).to_pylist():
                ours.setdefault(row["index"], {}).setdefault(row.get("draw", 0), row)
        kept = {i: rows for i, rows in ours.items() if len(rows) == draws} | kept
    assert len(kept) == seal["terms"]["size"]
    rows = [kept[index][draw] for index in sorted(kept) for draw in range(draws)]
    assert rows == pq.read_table(attempt / "predictions.parquet").to_pylist()
    assert read_record(attempt / "metrics.json", 1)["nonces"] == [seal["nonce"]]
