"""How often the check refuses an unchanged model, and how often it notices a changed one."""

import random
import zlib
from functools import cache

import numpy as np
import pytest
import torch

from tests.faults import IN_FULL
from writer import InputError, Writer

SIZE, BATCH_SIZE = 1024, 8
# The stored outputs are drawn anew so often, or all trials would share their luck.
TRIALS_A_STORE = 50


def repeatable(ids, draw):
    return {"pred": [str(one % 7) for one in ids], "target": ["0"] * len(ids)}


def noisy(ids, draw):
    """The noise is about as large as what counts as rounding."""
    return {"pred": [draw.gauss(1, 0.002) for _ in ids], "target": [1.0] * len(ids)}


def sampling(ids, draw):
    return {"pred": [str(draw.random() < one / SIZE) for one in ids], "target": ["0"] * len(ids)}


def masked_at_random(ids, draw):
    target = np.array([[-100 if draw.random() > 0.15 else 1 for _ in range(6)] for _ in ids])
    return {"pred": (target > 0).astype(int), "target": target}


@cache
def attention():
    generator = torch.Generator().manual_seed(0)
    tokens = [torch.randn(3 + one % 29, 16, generator=generator).bfloat16() for one in range(SIZE)]
    return tokens, torch.randn(16, 4, generator=generator).bfloat16()


def bfloat16_in_other_batches(ids, draw):
    """Left padding moves where each sum is rounded, and float32 logits hide the precision."""
    tokens, weights = attention()
    x = torch.nn.utils.rnn.pad_sequence([tokens[one] for one in ids], True, padding_side="left")
    logits = sum(part.sum(1) for part in x.split(4, 1)) @ weights
    return {"logits": logits.float(), "target": [0] * len(ids)}


def tied_to_its_batch(ids, draw):
    """The worst case: a third of the answers follow from which samples share the batch."""
    pred = [zlib.crc32(repr(sorted(ids)).encode()) if one % 3 == 0 else 0 for one in ids]
    return {"pred": list(map(str, pred)), "target": ["0"] * len(ids)}


def changed(share):
    def model(ids, draw):
        is_new = [zlib.crc32(str(one).encode()) % 100 < share for one in ids]
        pred = [f"{one % 7}{'!' * new}" for one, new in zip(ids, is_new, strict=True)]
        return {"pred": pred, "target": ["0"] * len(ids)}

    return model


def count_refusals(root, before, after, trials, lockstep):
    draw, refused, spent = random.Random(0), 0, 0
    for trial in range(trials):
        name = str(trial // TRIALS_A_STORE)
        options = {"size": SIZE, "resume": "key", "name": name, "task": "none"}
        if trial % TRIALS_A_STORE == 0:
            with Writer(root, **options) as writer:
                for ids in writer.remaining(range(SIZE), batch_size=BATCH_SIZE, lockstep=True):
                    writer.log(ids, **before(ids, draw))
        try:
            with Writer(root, **options) as writer:
                for ids in writer.remaining(range(SIZE), batch_size=BATCH_SIZE, lockstep=lockstep):
                    writer.log(ids, **after(ids, draw))
                    spent += len(ids)
        except InputError:
            refused += 1
    print(f"refused {refused:,} of {trials:,}, for {spent / trials:.0f} samples each")
    return refused


@pytest.fixture(autouse=True)
def _seeded_nonces(monkeypatch):
    """A worker's nonce seeds its choice of samples."""
    draw = random.Random(0)
    monkeypatch.setattr("secrets.token_hex", lambda count: draw.randbytes(count).hex())


@pytest.mark.parametrize("lockstep", [False, True])
@pytest.mark.parametrize(
    "model",
    [repeatable, noisy, sampling, masked_at_random, bfloat16_in_other_batches, tied_to_its_batch],
)
def test_an_unchanged_model_is_refused_at_most_once_in_1000(root, model, lockstep):
    trials = (300 if lockstep else 1000) if IN_FULL else 2
    assert count_refusals(root, model, model, trials, lockstep) <= trials // 1000


@pytest.mark.parametrize("lockstep", [False, True])
def test_a_change_in_half_the_outputs_is_noticed_99_times_in_100(root, lockstep):
    trials = 500 if IN_FULL else 2
    assert count_refusals(root, repeatable, changed(50), trials, lockstep) >= 0.99 * trials
