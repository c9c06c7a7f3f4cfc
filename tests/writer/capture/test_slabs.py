"""Pinned slabs, and the copies into them, on the stand-in for a GPU."""

import random

import numpy as np
import pytest
import torch

from tests.support.jobs import only_result
from writer import InputError, Writer
from writer.capture import slabs
from writer.capture.slabs import PinnedBuffer

SLAB = 1 << 12


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_BYTES", SLAB)
    monkeypatch.setattr(slabs, "_slabs", [])
    monkeypatch.setattr("writer.capture.transfers._SMALL_BYTES", 256)


def allocate(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8)


def stored(root):
    return only_result(root).array("value")


@pytest.mark.parametrize("seed", range(5))
def test_parts_that_are_held_never_overlap_or_pass_the_limit(seed):
    rng, held, refused = random.Random(seed), [], 0
    buffers = [PinnedBuffer(5 * SLAB + 1), PinnedBuffer(3 * SLAB)]
    for mark in range(1, 250):
        nbytes = rng.choice([1, 17, SLAB - 1, SLAB, rng.randrange(1, 3 * SLAB)])
        if parts := rng.choice(buffers).take(nbytes, allocate):
            assert sum(len(part.values) for part in parts) == nbytes
            for slab, start, values in parts:
                assert start % 16 == 0
                slab.memory[start : start + len(values)] = mark
            held.append((mark, [part.values[:].view(np.int8).view(np.uint8) for part in parts]))
        refused += parts is None
        parts = values = None
        assert all((view == one).all() for one, views in held for view in views)
        held = [one for one in held if rng.random() < 0.7]
        assert len(slabs._slabs) <= 8
    assert 0 < refused < 150


def log_steadily(root, gpu, step, *, flush=False):
    with Writer(root, size=400, step=step) as writer:
        for start in range(0, 400, 4):
            index = gpu.put(torch.arange(start, start + 4))
            writer.log(index, value=index[:, None] * gpu.put(torch.ones(50)))
            if flush and start % 40 == 0:
                writer._member.flusher.flush()
    return writer


def test_later_evaluations_allocate_nothing(root, gpu):
    kept = [log_steadily(root, gpu, 0)]  # a closed Writer holds no slab
    first = len(gpu.pinned), gpu.events
    kept += [log_steadily(root, gpu, step) for step in (1, 2)]
    assert (len(gpu.pinned), gpu.events) == first
    assert set(gpu.pinned) == {SLAB}
    assert stored(root / "eval" / "2")[:, 7].tolist() == list(range(400))


def test_a_steady_loop_reuses_a_few_slabs(root, gpu):
    log_steadily(root, gpu, 0, flush=True)
    assert len(gpu.pinned) <= 10  # of the 21 that its rows fill
    assert stored(root)[:, 7].tolist() == list(range(400))
    assert gpu.caller_waits == 0


def test_many_small_tensors_share_a_copy_for_each_dtype_and_one_event(root, gpu):
    def found(count):
        boxes = torch.arange(4.0 * count).reshape(4, count).T
        return {"boxes": gpu.put(boxes), "labels": gpu.put(torch.arange(count))}

    with Writer(root, size=32) as writer:
        writer.log(range(32), found=[found(1 + at % 3) for at in range(32)])
    assert (len(gpu.stream.queued), gpu.records, gpu.events, len(gpu.pinned)) == (2, 1, 1, 1)
    last = only_result(root).to_pandas()["found"][31]
    assert np.stack(last["boxes"]).tolist() == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert last["labels"].tolist() == [0, 1]


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int16", "uint32", "int64", "float16", "bfloat16", "float64"]
)
def test_a_tensor_may_lie_across_slabs(root, gpu, dtype):
    values = torch.randint(100, (3001, 3), generator=torch.manual_seed(0)).T
    values = values.to(getattr(torch, dtype))
    with Writer(root, size=3) as writer:
        writer.log(range(3), odd=gpu.put([True, False, True]), value=gpu.put(values))
    assert stored(root).tolist() == values.tolist()


def test_what_would_pass_the_bound_is_not_pinned(root, gpu):
    gpu.allows_blocking_copies = True
    with Writer(root, size=40, buffer_bytes=8 * SLAB) as writer:
        for at in range(40):
            width = 20 * SLAB if at == 30 else 500
            writer.log([at], value=gpu.put(torch.full((1, width), float(at))))
    assert sum(gpu.pinned) <= 8 * SLAB
    assert gpu.blocking_copies >= 1
    assert [set(row.tolist()) for row in stored(root)] == [{at} for at in range(40)]


def test_a_slab_that_was_pinned_in_inference_mode_is_used_outside_it(root, gpu):
    with Writer(root, size=2) as writer:
        with torch.inference_mode():
            writer.log([0], value=gpu.put([1.0]))
        writer.log([1], value=gpu.put([2.0]))
    assert not slabs._slabs[0].memory.is_inference()
    assert stored(root).tolist() == [1, 2]


def test_copies_from_two_streams_both_arrive(root, gpu):
    with Writer(root, size=2) as writer:
        writer.log([0], value=gpu.put([1.0]))
        gpu.use_another_stream()
        writer.log([1], value=gpu.put([2.0]))
    assert stored(root).tolist() == [1, 2]


def test_a_dropped_batch_lands_before_its_slab_is_used_again(root, tmp_path, gpu):
    dropped, first = Writer(tmp_path / "dropped", size=1), gpu.stream
    dropped.log([0], value=gpu.put([1.0]))
    dropped.abort(RuntimeError("out of memory"))
    gpu.use_another_stream()
    with Writer(root, size=1) as writer:
        writer.log([0], value=gpu.put([2.0]))
        assert first.done == len(first.queued) == len(gpu.pinned) == 1
    assert stored(root).tolist() == [2]


def test_log_cannot_be_captured_in_a_graph(root, gpu):
    with Writer(root, size=1) as writer:
        gpu.is_capturing = True
        with pytest.raises(InputError, match=r"after each replay\(\)"):
            writer.log([0], value=gpu.put([1.0]))
        gpu.is_capturing = False
        writer.log([0], value=gpu.put([2.0]))
    assert stored(root).tolist() == [2]


def test_a_resumable_evaluation_waits_only_for_an_index_on_the_gpu(root, gpu):
    with Writer(root, size=2, resume="model") as writer:
        writer.log([0], value=gpu.put([1.0]))
        assert gpu.caller_waits == 0
        writer.log(gpu.put([1]), value=gpu.put([2.0]))
        assert (gpu.thread.device.index, gpu.thread.capture_mode) == (0, 0)
    assert stored(root).tolist() == [1, 2]
