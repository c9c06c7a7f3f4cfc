"""Long and large evaluations, in small: the limits are patched low, or the work is cut short."""

import math
import re
from collections import Counter
from itertools import islice

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from benchmarks import day_files
from tests.support.jobs import only_result
from tests.support.resuming import (
    attempt_of,
    commit,
    exact_result,
    join,
    kill,
    log_squares,
    run,
)
from writer import InputError
from writer.commit.pulse import Pulse
from writer.format import paths
from writer.format.records import Record, Shard, encode_record, read_record
from writer.format.resumable.order import Order
from writer.format.resumable.records import Claim, Commits, Heartbeat, Seal, SealedWorker
from writer.format.resumable.seal import read_seal
from writer.format.shards import MAX_DECODED_BYTES
from writer.resume import claims, commits, heartbeat, sharing
from writer.resume import worker as worker_module
from writer.storage.folder import Folder


def commit_each(writer, ids):
    for one in ids:
        log_squares(writer, [one])
        commit(writer)


def files_in(root, folder):
    return sorted((attempt_of(root) / folder).rglob("[!.]*.*"))


@pytest.mark.parametrize("meta", [None, "x" * 300_000], ids=["plain", "large meta"])
def test_many_commits_leave_one_record_and_a_few_shards(root, monkeypatch, meta):
    monkeypatch.setattr(commits, "MERGED_AT_ONCE", 3)
    with join(root, 32, meta=meta) as writer:
        commit_each(writer, range(32))
    (sealed,) = read_seal(Folder.at(attempt_of(root))).workers
    assert [shard.rows for shard in sealed.shards] == [27, 3, 1, 1]
    assert (len(files_in(root, paths.COMMITS)), len(files_in(root, paths.SHARDS))) == (1, 4)
    exact_result(root, 32)


@pytest.mark.parametrize(("workers", "hours"), [(256, 16), (1024, 24)])
def test_a_long_evaluation_is_within_the_limit_even_if_no_shard_is_merged(workers, hours):
    records = workers * math.ceil(hours * 3600 / 24 / commits._SHARDS_A_RECORD)
    assert 2 * records <= commits.MAX_RECORDS


def test_the_seal_of_the_most_records_is_small_enough_to_read(root):
    run(root)
    seal, most = read_seal(Folder.at(attempt_of(root))), MAX_DECODED_BYTES
    shard = Shard(paths.worker_shard("f" * 12, 9_999_999), most, most, "f" * 8, most)
    worker = SealedWorker("f" * 12, "h" * 255, [shard] * commits._SHARDS_A_RECORD, 1e9 / 7)
    one, two = (len(encode_record(replace(seal, workers=[worker] * n))) for n in (1, 2))
    # Workers that are at work when the limit is reached may each add a record or two.
    assert one + 1.5 * commits.MAX_RECORDS * (two - one) < Seal.MAX_BYTES


def test_past_the_most_records_work_is_refused_and_what_is_done_is_kept(root, monkeypatch):
    monkeypatch.setattr(commits, "MAX_RECORDS", 3)
    monkeypatch.setattr(commits, "_SHARDS_A_RECORD", 2)
    with pytest.raises(InputError, match="3 records of commits"), join(root) as writer:
        commit_each(writer, range(24))
    before = sorted(attempt_of(root).rglob("*"))
    with pytest.raises(InputError, match="What is done is kept"):
        join(root)
    assert sorted(attempt_of(root).rglob("*")) == before
    monkeypatch.setattr(commits, "MAX_RECORDS", 100)
    assert sorted(run(root)) == list(range(6, 24))
    exact_result(root)


def test_an_evaluation_that_ends_at_the_most_records_has_its_result(root, monkeypatch):
    monkeypatch.setattr(commits, "MAX_RECORDS", 3)
    monkeypatch.setattr(commits, "_SHARDS_A_RECORD", 2)
    writer = join(root, 6)
    commit_each(writer, range(6))
    kill(writer)
    assert run(root, size=6) == []
    exact_result(root, 6)


def test_a_batch_of_long_ids_has_a_result_or_is_refused_before_it_is_written(root, monkeypatch):
    # A thousandth of 700,000 ids, against a thousandth of each limit.
    monkeypatch.setattr(Record, "MAX_BYTES", Record.MAX_BYTES // 1000)
    monkeypatch.setattr(Commits, "MAX_BYTES", Commits.MAX_BYTES // 1000)
    monkeypatch.setattr(worker_module, "_MAX_INDEX_BYTES", worker_module._MAX_INDEX_BYTES // 1000)
    with join(root, 700) as writer:
        with pytest.raises(InputError, match="Log smaller batches"):
            writer.log([f"{n:0200d}" for n in range(700)], value=np.ones(700))
        assert not files_in(root, paths.SHARDS)
        # JSON takes six bytes for each of these characters.
        writer.log(["\x01" * 170 + str(n) for n in range(700)], value=np.arange(700.0))
    assert files_in(root, paths.COMMITS)[0].stat().st_size > Record.MAX_BYTES
    assert only_result(root).metrics == {"mean:value": 349.5}


def test_meta_that_is_too_large_to_write_at_each_commit_is_refused_before_writing(root):
    with pytest.raises(InputError, match=r"meta= takes 1,048,578 bytes .* Save it in a file"):
        join(root, meta="x" * (1 << 20))
    assert not list(root.rglob("*"))


def test_a_worker_that_leaves_reads_few_claims_and_the_last_finds_what_is_free(
    root, monkeypatch, lasting_heartbeats
):
    monkeypatch.setattr(sharing, "_CHUNKS_DRAWN", 2)
    read = Counter()

    def counted(folder, file, kind):
        read[kind] += 1
        return read_record(folder, file, kind)

    monkeypatch.setattr(claims, "read_record", counted)
    busy = join(root)
    batches = busy.remaining(range(24), batch_size=1)
    in_hand = [next(batches) for _ in range(12)]
    assert len(run(root, batch_size=1)) == 12
    assert read[Claim] == 2
    busy.abort(KeyboardInterrupt())
    assert sorted(run(root, batch_size=1)) == sorted(one for (one,) in in_hand)
    exact_result(root)


def test_heartbeats_slow_down_with_many_workers_and_may_begin_at_any_moment(root, monkeypatch):
    class Eager(Pulse):
        def __init__(self, write, seconds):
            write()  # as its thread does, if the caller is paused for a beat
            super().__init__(write, seconds)

    monkeypatch.setattr(heartbeat, "Pulse", Eager)
    heart, seconds = heartbeat.HeartbeatWriter(Folder.at(root), "a"), []
    for count in (64, 65, 1024, 4096, 8):
        heart.slow_down_for(count)
        heart.pulse.beat()
        seconds.append(heart.pulse.seconds)
    heart.close()
    assert seconds == [1, 2, 16, 16, 1]


@pytest.mark.parametrize(("times_slower", "stands_back"), [(1, False), (8, True)])
def test_a_slow_worker_leaves_the_last_batches_to_a_quick_one_but_only_once(
    root, times_slower, stands_back
):
    with join(root, 40) as first, join(root, 40) as second:
        slow, quick = (claims.Claims(w._member, Order(range(40), "", 1)) for w in (first, second))
        ours, theirs, count = slow.claim_unclaimed(), quick.claim_unclaimed(), 0
        while next(ours, None):
            count += 1 + len(list(islice(theirs, times_slower)))
        assert (slow.standing_back_seconds > 0, count) == (stands_back, 36 if stands_back else 40)
        assert count + len(list(slow.claim_unclaimed())) == 40


def test_a_slow_worker_does_the_last_batches_if_the_quick_one_has_left(root, monkeypatch):
    monkeypatch.setattr(sharing, "_MAX_AHEAD", 0)
    with join(root, 40) as slow, join(root, 40) as quick:
        theirs = quick.remaining(range(40))
        for turn, ids in enumerate(slow.remaining(range(40))):
            log_squares(slow, ids)
            for others in islice(theirs, 8):
                log_squares(quick, others)
            if turn == 3:
                theirs.close()
    exact_result(root, 40)


@pytest.mark.parametrize("peers", [1, 8, 1024])
def test_chunks_shrink_so_that_a_worker_four_times_slower_ends_with_the_rest(peers):
    left, sizes = 300 * peers, []
    while left:
        for size in np.diff([0, *claims.plan_page(1, left, 100.0, 60.0, peers)]):
            left -= size
            assert size == 1 or 4 * size <= (left + size) / peers
            sizes.append(size)
    assert len(sizes) <= 40 * max(peers, 8)


@pytest.mark.parametrize("is_text", [False, True])
def test_the_benchmarks_day_has_the_files_that_real_workers_leave(tmp_path, monkeypatch, is_text):
    for module, name, value in [
        (commits, "MERGED_AT_ONCE", 3),
        (claims, "_CHUNK_SECONDS", 0),  # as when a batch takes half a minute
        (claims, "_CHUNK_SHARE", 0),
        (sharing, "_MAX_AHEAD", 0),
        (day_files, "_SLOWEST", day_files._FASTEST),
    ]:
        monkeypatch.setattr(module, name, value)
    day, made, real = day_files.Day(2, 14, 2, is_text), tmp_path / "made", tmp_path / "real"
    day_files.write_day(made, day)
    writers = [join(real, day.size, day_files.KEY) for _ in range(2)]
    loops = [writer.remaining(day.ids(), batch_size=2) for writer in writers]
    for turn in range(12):
        for writer, ids in zip(writers, map(next, loops), strict=True):
            if turn < 11:
                writer.log(ids, value=day_files.values_of(ids))
                commit(writer)
    for writer in writers:
        writer._member._save()  # as SIGTERM does
        kill(writer)
    assert contents_of(made) == contents_of(real)


def contents_of(root):
    """Each worker's files, less names, times and sizes in memory, and the attempt's own."""
    attempt, found = attempt_of(root), []
    claimed = {
        file.name: read_record(Folder.at(file.parent), file.name, Claim)
        for file in files_in(root, paths.CLAIMS)
        if file.name != "page.json"
    }
    for file in files_in(root, paths.COMMITS):
        record = read_record(Folder.at(file.parent), file.name, Commits)
        name = record.worker
        beat = read_record(Folder.at(attempt / paths.WORKERS), f"{name}.json", Heartbeat)
        records = [
            replace(record, host=""),
            replace(beat, host="", beat=0, elapsed_seconds=0),
            {k: one for k, one in claimed.items() if one.worker == name},
        ]
        shards = {
            shard.name.replace(name, ""): shard.read_bytes()
            for shard in files_in(root, paths.SHARDS)
            if name in shard.name
        }
        text = msgspec.json.encode(records, order="sorted").decode().replace(name, "")
        found.append((re.sub(r'"(written_at|memory_bytes)":[\d.]+', "", text), shards))
    orders = [folder.name for folder in (attempt / paths.CLAIMS).iterdir()]
    return sorted(found), orders, sorted(file.name for file in attempt.iterdir())
