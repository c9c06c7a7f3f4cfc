"""Damaged, forged and oversized files are caught, or do no harm."""

import json
import random
import resource
import shutil
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aggregator.directory.discovery import find_attempts
from aggregator.planning.config import load_config
from aggregator.results.status import read_status
from tests.faults import IN_FULL
from tests.faults.forks import exact, write_rank, write_share
from tests.faults.spilling import SPILLING, on_each_spill
from tests.support.jobs import failure_of, only_result, write_ranks
from tests.support.processes import REPOSITORY, cli
from writer import EvaluationFailed, InputError
from writer.format import paths
from writer.format.shards import decode_shard, describe_shard
from writer.storage.folder import Folder

MARKER = "eval/0/100/rank-00001.marker.json"
fuzz = settings(max_examples=2000 if IN_FULL else 100)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    root = tmp_path_factory.mktemp("sound")
    for rank in range(2):
        write_rank(root, 100, rank)
    return root


@pytest.fixture(scope="module")
def scored(sound, tmp_path_factory):
    root = shutil.copytree(sound, tmp_path_factory.mktemp("scored") / "evals")
    only_result(root)
    assert status_of(root).metrics == exact(100)
    return root


def status_of(root):
    (attempt,) = find_attempts(Folder.at(root))
    return read_status(attempt).result()


def shards_listed(root):
    """The nonce and checksums, which are what ties a result to its markers."""
    record = json.loads((root / MARKER).read_text())
    with suppress(TypeError, KeyError):
        return record["nonce"], [shard["crc32"] for shard in record["shards"]]


def forge(marker, change):
    """As somebody who can write to the directory could: with a checksum that matches."""
    record = json.loads(marker.read_text())
    del record["crc32"]
    change(record)
    rest = json.dumps(record)[1:].encode()
    marker.write_bytes(b'{"crc32": "%08x",\n' % zlib.crc32(rest) + rest)


def damage(files, chance):
    file, other = chance.sample(files, 2)
    data, how = bytearray(file.read_bytes()), chance.choice(["flip", "truncate", "swap", "delete"])
    if how == "flip":
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        file.write_bytes(data)
    elif how == "truncate":
        file.write_bytes(data[: chance.randrange(len(data))])
    elif how == "swap":
        file.write_bytes(other.read_bytes())
        other.write_bytes(data)
    else:
        file.unlink()


def write_resumable(root):
    """Two workers' commits, as the first stops early."""

    def stop():
        raise InterruptedError

    with suppress(InterruptedError):
        write_share(root, 100, after_batch=stop)
    write_share(root, 100)
    return root


@pytest.mark.sweep
@pytest.mark.parametrize("memory", [None, SPILLING])
@pytest.mark.parametrize("kind", ["ranks", "resumable"])
def test_random_damage(sound, tmp_path, monkeypatch, kind, memory):
    sound = write_resumable(tmp_path / "sound") if kind == "resumable" else sound
    scored = shutil.copytree(sound, tmp_path / "scored")
    expected, chance = only_result(scored).to_pandas(), random.Random(f"{kind} {memory}")
    outcomes, spills = Counter(), Counter()
    on_each_spill(lambda: spills.update(["pieces"]), monkeypatch.setattr)
    for _ in range(2500 if IN_FULL else 120):
        root = shutil.copytree(chance.choice([sound, scored]), tmp_path / "damaged")
        files = sorted(filter(Path.is_file, root.rglob("*")))
        # Claims and heartbeats are many, and only hints.
        vital = [file for file in files if not {*paths.HINT_FOLDERS} & {*file.parts}]
        damage(vital if chance.random() < 0.8 else files, chance)
        result, outcome = only_result(root, memory=memory), "caught"
        assert result.metrics == (exact(100) if result.state == "complete" else {})
        assert "Unexpected" not in str(result.error)
        with suppress(EvaluationFailed):
            assert result.to_pandas().equals(expected)
            outcome = "harmless"
        outcomes[outcome] += 1
        shutil.rmtree(root)
    print(f"damage, {kind}{', spilling' if memory else ''}: {dict(outcomes)}")
    # Most of a resumable evaluation's records are not needed once it is sealed.
    assert outcomes["caught"] > (20 if kind == "ranks" else 5)
    assert outcomes["harmless"] > 20
    assert bool(spills) == bool(memory)


WORDS = st.sampled_from(
    ["x", "list", "struct", "int64", "string", "mean", "tokens", "", "../x", "index"]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**64) | st.text(max_size=3) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@pytest.mark.slow
@fuzz
@given(st.integers(0, 10**4), JSON)
def test_any_field_of_a_marker(sound, scored, tmp_path_factory, at, value):
    def change(record):
        node, key = (found := list(places(record)))[at % len(found)]
        node[key] = value

    root = shutil.copytree(sound, tmp_path_factory.mktemp("fuzz") / "evals")
    forge(root / MARKER, change)
    assert status_of(root).metrics == {}
    result = only_result(root)
    assert result.metrics.get("mean:x", 105.5) == 105.5
    assert "Unexpected" not in str(result.error)

    # Forged after it was scored, the numbers may stand only while the markers are still whole.
    shutil.copy(scored / "eval/0/100/metrics.json", root / "eval/0/100")
    status = status_of(root)
    assert status.metrics == (exact(100) if status.state == "complete" else {})
    if shards_listed(root) != shards_listed(sound):
        assert status.metrics == {}


KEYS = st.sampled_from(
    ["metrics", "options", "class_names", "ground_truth", "evaluations", "ignore", "1", "²"]
)
TOML = st.recursive(
    st.sampled_from(
        [
            "1",
            "nan",
            "true",
            "1979-05-27",
            "'miou'",
            "'ece(bins='",
            "'@'",
            '"a\\u0000"',
            "'~no/x'",
            "''",
        ]
    ),
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda items: f"[{', '.join(items)}]")
        | st.tuples(KEYS, inner).map(lambda pair: f'{{ "{pair[0]}" = {pair[1]} }}')
    ),
    max_leaves=5,
)


@fuzz
@given(st.binary(max_size=20) | st.tuples(KEYS, TOML).map(lambda p: f'"{p[0]}" = {p[1]}'.encode()))
def test_any_config(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "fuzz.toml"
    path.write_bytes(content)
    try:
        load_config(path)
    except InputError as error:
        message = str(error)
    else:
        message = str(path)
    assert str(path) in message


def test_a_marker_cannot_point_outside(sound, root, tmp_path):
    shutil.copytree(sound, root)
    shard = next(root.rglob("rank-00001.*.000000.parquet"))
    shard.symlink_to(shard.rename(tmp_path / shard.name))
    assert "cannot be read" in failure_of(root)
    forge(
        root / MARKER, lambda record: record["shards"][0].update(file=f"../../../../{shard.name}")
    )
    assert "is damaged" in failure_of(root)


def deep(depth):
    return {"list": deep(depth - 1)} if depth else "int"


def write_bomb(root, record):
    """A small file of nulls, each of which would take a megabyte."""
    listed = record["shards"][0]
    path, nothing = root / "eval/0/100" / listed["file"], pa.nulls(50, pa.binary(1 << 20))
    table = pa.table({"index": range(50), "x": nothing})
    with pq.ParquetWriter(path, table.schema, use_dictionary=False) as parquet:
        for _ in range(400):
            parquet.write_table(table)
    listed.update(bytes=path.stat().st_size, crc32=f"{zlib.crc32(path.read_bytes()):08x}")


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda root, r: r.update(meta="x" * (65 << 20)), "more than 67,108,864"),
        (lambda root, r: r.update(world_size=10**9), "world_size"),
        (
            lambda root, r: r["layout"].update(
                columns=dict.fromkeys(map(str, range(10**5)), "int")
            ),
            "10,000 columns",
        ),
        (lambda root, r: r["layout"].update(columns={"x": deep(200)}), "nested over 64"),
        (lambda root, r: r["layout"].update(classes={"logits": 10**15}), "classes"),
        (lambda root, r: r["shards"][0].update(rows=10**18), "bytes or rows"),
        (write_bomb, "it would decode to"),
    ],
)
@pytest.mark.slow
def test_past_a_limit_the_refusal_is_cheap(sound, root, change, message):
    shutil.copytree(sound, root)
    forge(root / MARKER, lambda record: change(root, record))
    done = cli("run", root, preexec_fn=capped)
    assert (done.returncode, message in done.stdout) == (1, True), done.stdout


@pytest.mark.slow
def test_a_huge_index_allocates_nothing_large(root):
    write_ranks(root, [[([0, 10**18], {"pred": [10**18, 0], "target": [10**18, 1]})]], size=None)
    assert "accuracy=0.5" in cli("run", root, preexec_fn=capped).stdout


def test_a_damaged_footer_never_takes_the_process_down():
    """`watch` reads a shard before any marker gives its checksum. pyarrow can abort on one."""
    data = min(REPOSITORY.glob("tests/stored/v1/*/2/a/*.parquet")).read_bytes()
    chance, refused = random.Random(0), 0
    for _ in range(2000 if IN_FULL else 400):
        damaged = bytearray(data)
        damaged[chance.randrange(len(data) // 2)] ^= 1 << chance.randrange(8)
        try:
            decode_shard(bytes(damaged), ["index", *describe_shard(bytes(damaged))[0].columns])
        except Exception:
            refused += 1
    assert refused
