"""The fingerprint of a model, against a reference in Python's own integers."""

import copy
import hashlib
import struct

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from tests.support.devices import NEEDS_CUDA, no_synchronisation
from writer import InputError
from writer.identity import weights
from writer.identity.weights import Fingerprint, is_whole, weights_of

WIDTH, MASK = 4096, 2**64 - 1


def splitmix(state):
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & MASK
    state = (state ^ state >> 27) * 0x94D049BB133111EB & MASK
    return state ^ state >> 31


FACTORS = [splitmix(0x9E3779B97F4A7C15 * (column + 1) & MASK) | 1 for column in range(WIDTH)]


def reference(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    data = bytes(dense.view(-1).view(torch.uint8).tolist())
    words = [word for (word,) in struct.iter_unpack("<i", data + bytes(-len(data) % 4))]
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    for start in range(0, len(words), WIDTH):
        total = sum(map(int.__mul__, words[start : start + WIDTH], FACTORS))
        digest.update(struct.pack("<Q", total & MASK))
    return digest.hexdigest()[:16]


def holding(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


def digest(tensor):
    return Fingerprint(holding(x=tensor)).read()["x"]


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def awkward_tensors(device="cpu"):
    values = random(30_011).to(device)
    return {
        "rows": values,
        "whole_rows": values[: 2 * WIDTH],
        "scalar": values[0],
        "empty": values[:0].view(0, 3),
        "float64": values.double(),
        "odd_length": values.bfloat16(),
        "odd_offset": values.half()[1:],
        "bytes": (values * 20).to(torch.int8)[3:],
        "flags": values > 0,
        "float8": values.to(torch.float8_e4m3fn),
        "conjugate": torch.complex(values, -values).conj(),
        "not_finite": values.log(),
        "strided": values[::3],
        "one_strided": values[::3][:1],
        "expanded": values[:7].expand(3000, 7),
        "transposed": values[:30_000].view(1, 100, 300).mT,
        "channels_last": values[:27_000].view(10, 3, 30, 30).to(memory_format=torch.channels_last),
    }


@pytest.mark.parametrize("block_rows", [1, 3, 32])
def test_digests_equal_the_reference_at_any_block_size(block_rows, monkeypatch):
    monkeypatch.setattr(weights, "_CPU_BLOCK_ROWS", block_rows)
    tensors = awkward_tensors()
    expected = {name: reference(tensor) for name, tensor in tensors.items()}
    assert Fingerprint(holding(**tensors)).read() == expected


def test_a_gpu_gives_the_same_digests_and_is_not_waited_for():
    tensors = {**awkward_tensors("cuda"), "blocks": random(5_000_001).cuda(), "host": random(9)}
    expected = Fingerprint(holding(**{name: one.cpu() for name, one in tensors.items()})).read()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), no_synchronisation():
        fingerprint = Fingerprint(holding(**tensors))
        tensors["blocks"].zero_()
    assert fingerprint.read() == expected


for mark in NEEDS_CUDA:
    mark(test_a_gpu_gives_the_same_digests_and_is_not_waited_for)


def test_every_small_change_is_noticed():
    matrix = random(128, 128)
    changed = [matrix, matrix.T, matrix.view(64, 256), matrix.view(torch.int32)]
    for bit in range(32):
        flipped = matrix.clone()
        flipped.view(torch.int32)[77, 5] ^= -(2**31) if bit == 31 else 1 << bit
        changed.append(flipped)
    for other in (1, 2, WIDTH - 1, WIDTH, 2 * WIDTH):
        swapped, negated = matrix.clone(), matrix.clone()
        swapped.view(-1)[[0, other]] = matrix.view(-1)[[other, 0]]
        negated.view(-1)[[0, other]] *= -1
        changed += [swapped, negated]
    changed += [torch.zeros(3), -torch.zeros(3), torch.zeros(4)]
    assert len({digest(one) for one in changed}) == len(changed)


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))


def test_it_is_of_the_moment_and_leaves_torch_as_it_was():
    model = network()
    expected = {name: reference(one) for name, one in model.state_dict().items()}
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        inside, made_inside = Fingerprint(model), copy.deepcopy(model)
    outside = Fingerprint(model)
    assert torch.equal(torch.get_rng_state(), state)
    model(random(5, 3))
    assert inside.read() == outside.read() == Fingerprint(made_inside).read() == expected
    assert Fingerprint(model).read()["1.running_mean"] != expected["1.running_mean"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_wrappers_change_nothing():
    model = network()
    expected = list(Fingerprint(model).read().items())
    nested = nn.Sequential(nn.DataParallel(model[0]), model[1])
    compiled = torch.compile(nn.DataParallel(model), backend="eager")
    for wrapped in (compiled, nested, AveragedModel(model), torch.jit.script(model), [model]):
        assert list(Fingerprint(wrapped).read().items()) == expected


def test_names_never_collide():
    model = nn.Linear(2, 2, bias=False)
    model.module = nn.Linear(2, 2, bias=False)
    for given in (model, nn.DataParallel(model)):
        found = weights_of(given)
        assert list(found) == ["weight", "weight'"]
        assert found["weight'"] is model.module.weight
    assert list(weights_of((model.module, nn.Linear(1, 1)))) == ["0.weight", "1.weight", "1.bias"]


def test_what_has_no_plain_bits_is_left_out():
    class Packed(nn.Parameter):
        """A subclass with storage of its own, as quantizing libraries have."""

    model = holding(kept=random(2))
    model.packed = Packed(random(2))
    model.register_buffer("cache", random(2), persistent=False)
    assert is_whole(model)
    model.lazy, model.meta = nn.LazyLinear(2), nn.Linear(2, 2, device="meta")
    model.register_buffer("sparse", torch.eye(2).to_sparse())
    model.partitioned = nn.Parameter(random(2))
    model.partitioned.ds_id = 0
    assert Fingerprint(model).read() == dict.fromkeys(["packed", "kept"], reference(random(2)))
    assert not is_whole(model)
    assert Fingerprint(nn.ReLU()).read() == Fingerprint([]).read() == {}


@pytest.mark.parametrize("model", ["resnet50", network().state_dict(), [network(), None]])
def test_only_modules_are_taken(model):
    with pytest.raises(InputError, match=r"model= must be a torch.nn.Module.*leave model= out"):
        weights_of(model)
