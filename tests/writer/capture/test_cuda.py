"""Tensors on a GPU. The same bodies run on the CPU, and on a stand-in whose copies arrive late."""

import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

from tests.support.devices import BUSY_CYCLES, NEEDS_CUDA, Late, no_synchronisation
from tests.support.jobs import only_result
from writer import Mean, Sum, Writer


def on_cuda(test):
    for mark in NEEDS_CUDA:
        test = mark(test)
    return test


def plain(value):
    if isinstance(value, dict):
        return {key: plain(inner) for key, inner in value.items()}
    return [plain(inner) for inner in value] if isinstance(value, list | np.ndarray) else value


def read_back(root, column):
    return plain(list(only_result(root).to_pandas()[column]))


COLUMNS = {
    "dense": (lambda put: put([[1.5, 2], [3, 4]]), [[1.5, 2], [3, 4]]),
    "transposed": (lambda put: put([[1, 2], [3, 4]]).T, [[1, 3], [2, 4]]),
    "with grad": (lambda put: put([1.0, 2.0], requires_grad=True) * 2, [2, 4]),
    "bool": (lambda put: put([True, False]), [True, False]),
    "bfloat16": (lambda put: put([1.0078125, 131072], dtype=torch.bfloat16), [1.0078125, 131072]),
    "scalars": (lambda put: [put(1.5), put(2.5)], [1.5, 2.5]),
    "ragged": (lambda put: [put([[1, 2]]), put([[3, 4], [5, 6]])], [[[1, 2]], [[3, 4], [5, 6]]]),
    "ragged and empty": (lambda put: [put([1, 2])[:0], put([3])], [[], [3]]),
    "dicts": (
        lambda put: [{"scores": put([0.5]), "n": put(1)}, {"scores": put([1.0, 2]), "n": put(2)}],
        [{"scores": [0.5], "n": 1}, {"scores": [1, 2], "n": 2}],
    ),
}


@pytest.mark.parametrize(("make", "expected"), COLUMNS.values(), ids=COLUMNS)
def test_a_column_is_logged_without_waiting(root, put, make, expected):
    index, values = put([4, 7]), make(put)
    with Writer(root, size=2) as writer, no_synchronisation(index):
        writer.log(index, value=values)
    assert read_back(root, "index") == [4, 7]
    assert read_back(root, "value") == expected


@pytest.mark.parametrize("width", [2, 20_000])
def test_a_subclass_takes_no_part_in_the_copy(root, gpu, width):
    class WithMetadata(Late):
        """Like MONAI's MetaTensor, it takes its first dimension for the batch."""

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            assert function.__name__ not in ("reshape", "cat", "copy_")
            return super().__torch_function__(function, types, args, kwargs)

    values = torch.rand(2, width)
    with Writer(root, size=2) as writer:
        writer.log(gpu.put([0, 1]), value=gpu.put(values).as_subclass(WithMetadata))
    assert read_back(root, "value") == values.tolist()
    assert gpu.caller_waits == 0


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda put: put([[1, 5], [2, 3]]), [(1, 5), (2, 3)]),
        (lambda put: [put(4), put(7)], [4, 7]),
    ],
    ids=["pairs", "scalars"],
)
def test_an_index_is_logged_without_waiting(root, put, make, expected):
    index, values = make(put), put([1.0, 2.0])
    with Writer(root, size=2) as writer, no_synchronisation(values):
        writer.log(index, value=values)
    assert read_back(root, "index") == expected


def test_batch_values_are_logged_without_waiting(root, put):
    batches = [(put([0, 1]), put(2.0), put(1)), (put([2]), put([6.0]), put(3))]
    with Writer(root, size=3) as writer, no_synchronisation(batches[0][0]):
        for index, loss, tokens in batches:
            writer.log(index, loss=Mean(loss, weight=tokens), tokens=Sum(tokens))
    metrics = only_result(root).metrics
    assert (metrics["mean:loss"], metrics["sum:tokens"]) == (5, 4)


def log_from_one_buffer(root, index, values):
    with Writer(root, size=40) as writer, no_synchronisation(index):
        for _ in range(20):
            writer.log(index, value=values)
            index += 2
            values += 20


def test_values_survive_their_buffer_being_overwritten_at_once(root, put):
    log_from_one_buffer(root, put([0, 1]), put([0.0, 10.0]))
    assert read_back(root, "value") == list(range(0, 400, 10))


def test_no_logged_tensor_is_kept(root, put):
    with Writer(root, size=2) as writer:
        tensors = [put([0, 1]), put([1.0, 2.0]), put([3])]
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
        writer.log(tensors[0], dense=tensors[1], ragged=[tensors[2], tensors[2]])
        assert all(storage() is not None for storage in storages)
        tensors.clear()
        assert all(storage() is None for storage in storages)


@on_cuda
def test_the_guard_catches_a_synchronisation():
    tensor = torch.ones(1, device="cuda")
    with no_synchronisation(tensor), pytest.raises(RuntimeError, match="synchroniz"):
        tensor.item()


@on_cuda
def test_values_made_on_a_side_stream_survive(root):
    with torch.cuda.stream(torch.cuda.Stream()):
        index = torch.arange(2, device="cuda")
        log_from_one_buffer(root, index, index * 10.0)
    assert read_back(root, "value") == list(range(0, 400, 10))


@on_cuda
def test_gpu_memory_does_not_grow_with_the_batches(root):
    before = torch.cuda.memory_allocated()
    with Writer(root, size=20 * 64) as writer:
        for start in range(0, 20 * 64, 64):
            writer.log(range(start, start + 64), value=torch.ones(1000, 64, device="cuda").T)
            assert torch.cuda.memory_allocated() <= before


def warm_up(root):
    """Loads the kernels and pins the first slab, either of which may synchronise."""
    with Writer(root, size=2, name="warm") as writer:
        writer.log(torch.arange(2, device="cuda"), value=torch.ones(2, device="cuda"))


@on_cuda
def test_the_stream_is_still_busy_after_log_returns(root, tmp_path):
    index, values = torch.arange(2, device="cuda"), torch.ones(2, device="cuda")
    warm_up(tmp_path / "warm")
    with Writer(root, size=2) as writer:
        torch.cuda._sleep(25 * BUSY_CYCLES)
        writer.log(index, value=values)
        assert not torch.cuda.current_stream().query()
    assert read_back(root, "value") == [1, 1]


@on_cuda
def test_a_graph_is_captured_while_the_background_threads_wait(root):
    values, graph = torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
    values += 0  # loads the kernel
    with Writer(root, size=4, resume="graphs", commit_seconds=1000) as writer:
        writer.log([0, 1], value=values)
        with torch.cuda.graph(graph):
            values += 1
            writer._member.flusher.flush()  # so their wait falls inside the capture
        graph.replay()
        writer.log([2, 3], value=values)
    assert read_back(root, "value") == [0, 0, 1, 1]


def run_alone(code, root):
    """Runs `code` in a new process, where nothing else has used a GPU."""
    prelude = f"import torch; from writer import Writer; root = {str(root)!r}\n"
    subprocess.run([sys.executable, "-c", prelude + code], check=True)


PINNED_BOUND = """
values, pinned = torch.rand(64, 20_000, device="cuda"), []
for step in range(3):
    with Writer(root, size=6400, step=step, buffer_bytes=64 << 20) as writer:
        for start in range(0, 6400, 64):
            writer.log(range(start, start + 64), value=values[:, start:])
    pinned.append(torch.cuda.host_memory_stats()["allocated_bytes.peak"])
assert 0 < max(pinned) <= 64 << 20, pinned
"""


@on_cuda
@pytest.mark.slow
def test_pinned_memory_stays_within_its_bound(root):
    run_alone(PINNED_BOUND, root)


SECOND_GPU = """
torch.cuda.set_device(1)
with Writer(root, size=2) as writer:
    writer.log(torch.arange(2, device="cuda"), value=torch.ones(2, device="cuda"))
assert torch._C._cuda_hasPrimaryContext(1)
assert not torch._C._cuda_hasPrimaryContext(0)
"""


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two CUDA devices")
def test_no_context_appears_on_another_device(root):
    run_alone(SECOND_GPU, root)
