"""An id stays with its sample through a collate function, or the function is refused."""

import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, default_collate

from aggregator import aggregate
from writer import InputError, Writer, indexed

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

_random = random.Random(0)
LENGTHS = [_random.randint(1, 12) for _ in range(48)]
# Sample i's tokens start at 100 + i, so a row shows which sample it is.
SAMPLES = [
    {"x": 50 * torch.arange(n) + 100 + at, "y": _random.randrange(2)}
    for at, n in enumerate(LENGTHS)
]
TEXTS = [{"text": "ab " * n, "y": one["y"]} for n, one in zip(LENGTHS, SAMPLES, strict=True)]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    _random.seed(0)


def pad(samples, batch_first=True, padding_side="right"):
    rows = [one["x"] for one in samples]
    if padding_side == "left":  # torch 2.4's pad_sequence has no such option
        x = pad_sequence([row.flip(0) for row in rows], batch_first=True).flip(1)
    else:
        x = pad_sequence(rows, batch_first=batch_first)
    return {"x": x, "y": torch.tensor([one["y"] for one in samples])}


def longest_first(samples):
    return sorted(samples, key=lambda one: -len(one.get("x", one.get("text"))))


def by_length(samples, **options):
    return pad(longest_first(samples), **options)


def in_place(samples):
    samples.sort(key=lambda one: len(one["x"]))
    return {"x": pad(samples)["x"] * 1000}


def tokenise(samples):
    rows = [torch.ones(len(one["text"].split()) + 2, dtype=torch.int64) for one in samples]
    return pad_sequence(rows, batch_first=True)


@dataclass
class Batch:
    x: torch.Tensor
    y: torch.Tensor


def first_tokens(batch):
    return batch["x"][:, 0]


def normalised(samples):
    rows = [{**one, "x": (one["x"] - 100) / 7} for one in samples]
    return by_length(rows)


def popping(samples):
    for one in samples:
        one["x"] += 1000
    labels = [one.pop("y") for one in samples if len(one["x"]) < 11]
    return pad_sequence([one["x"] for one in samples if "y" not in one], True), labels


MOVING = {
    "normalised": (normalised, lambda batch: (batch["x"][:, 0] * 7).round() + 100),
    "reversed": (lambda s: pad(s[::-1]), first_tokens),
    "masked": (lambda s: (*masked(longest_first(s)), by_length(s)), lambda b: first_tokens(b[2])),
    "sorted": (by_length, first_tokens),
    "in place": (in_place, lambda batch: batch["x"][:, 0] // 1000),
    "time first": (partial(by_length, batch_first=False), lambda batch: batch["x"][0]),
    "left padding": (
        partial(by_length, padding_side="left"),
        lambda batch: batch["x"].masked_fill(batch["x"] == 0, 999).min(1).values,
    ),
    "object": (lambda s: Batch(**by_length(s)), lambda batch: batch.x[:, 0]),
    "list": (longest_first, lambda batch: torch.stack([one["x"][0] for one in batch])),
    "shuffled": (lambda s: pad(_random.sample(s, len(s))), first_tokens),
    "dropped": (lambda s: pad([one for one in s if len(one["x"]) < 11] or s), first_tokens),
    "cut short": (lambda s: pad(s[:5]), first_tokens),
    "first dropped": (lambda s: pad([o for o in s if o["x"][0] % 5] or s), first_tokens),
    "drawn": (lambda s: pad([o for o in s if _random.random() > 0.2] or s), first_tokens),
    "replaced": (lambda s: pad([s[-1], *s[1:]]), first_tokens),
}


@pytest.mark.parametrize("size", [2, 7])
@pytest.mark.parametrize("kind", MOVING)
def test_the_index_follows_the_rows(kind, size):
    collate, tokens = MOVING[kind]
    pairs = list(indexed(DataLoader(SAMPLES, size, collate_fn=collate)))
    for index, batch in pairs:
        assert index.tolist() == (tokens(batch) - 100).tolist()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("as_length", [int, torch.ones])
def test_a_sorted_repeat_does_not_replace_another_sample(root, workers, as_length):
    samples = [(as_length(9), 1, 1), (as_length(2), 1, 0), (as_length(5), 0, 0)]

    def collate(samples):
        ordered = sorted(samples, key=lambda one: -torch.as_tensor(one[0]).sum())
        return default_collate([one[1:] for one in ordered])

    for rank in range(2):
        sampler = DistributedSampler(samples, 2, rank, shuffle=False)
        loader = DataLoader(samples, 2, sampler=sampler, collate_fn=collate, num_workers=workers)
        with Writer(root, size=3, rank=rank, world_size=2, attempt="a") as writer:
            for index, (target, pred) in indexed(loader):
                writer.log(index, target=target, pred=pred)
    assert aggregate(root)[0].metrics["accuracy"] == 2 / 3


def test_a_sorted_dataset_whose_last_batch_wraps_around():
    samples = [{"x": torch.arange(90 - at) + 100 + at, "y": 0} for at in range(83)]
    loader = DataLoader(samples, 4, sampler=[*range(83), 0], collate_fn=by_length)
    assert [index.tolist() for index, _ in indexed(loader)][-1] == [0, 80, 81, 82]


def ids_of(samples, size, collate):
    pairs = indexed(DataLoader(samples, size, collate_fn=collate))
    return torch.cat([index for index, _ in pairs]).tolist()


def joined(samples):
    sizes = torch.tensor([len(one["x"]) for one in samples])
    nodes = torch.cat([one["x"] for one in samples])
    return {"nodes": nodes, "graph": torch.arange(len(samples)).repeat_interleave(sizes)}


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("collate", [pad, joined, lambda s: pad(s)["y"]])
def test_a_sample_that_is_dropped_late(collate, size):
    samples = [None if at == 41 else one for at, one in enumerate(SAMPLES)]
    ids = ids_of(samples, size, lambda s: collate([one for one in s if one]))
    assert ids == [at for at in range(48) if at != 41]


def test_a_function_that_drops_samples_and_scales_by_the_batch():
    def collate(samples):
        x = pad([one for one in samples if len(one["x"]) > 3] or samples)["x"]
        return x / x.sum()

    assert ids_of(SAMPLES, 8, collate) == [at for at in range(48) if LENGTHS[at] > 3]


UNREADABLE = [None if at in (20, 41) else one for at, one in enumerate(SAMPLES)]


def refilled(samples, spare):
    kept = [one for one in samples if one]
    return pad(kept + [spare(kept) for _ in range(len(samples) - len(kept))])


@pytest.mark.parametrize("size", [2, 8])
def test_a_refill_from_the_batch_is_followed(size):
    loader = DataLoader(UNREADABLE, size, collate_fn=lambda s: refilled(s, lambda kept: kept[0]))
    for index, batch in indexed(loader):
        assert index.tolist() == (first_tokens(batch) - 100).tolist()


@pytest.mark.parametrize("size", [1, 2, 8])
@pytest.mark.parametrize(
    "collate",
    [
        lambda s: refilled(s, lambda _: _random.choice(SAMPLES[:8])),
        lambda s: pad([one or SAMPLES[0] for one in s]),
    ],
)
def test_a_refill_from_the_dataset_is_refused(collate, size):
    with pytest.raises(InputError, match="replaces samples"):
        ids_of(UNREADABLE, size, collate)


@pytest.mark.parametrize("size", [1, 2])
def test_a_batch_with_no_readable_sample(size):
    def collate(samples):
        return pad(kept) if (kept := [one for one in samples if one]) else None

    pairs = indexed(DataLoader([None, None, *SAMPLES[:2]], size, collate_fn=collate))
    assert [at for index, _ in pairs for at in index.tolist()] == [2, 3]


@pytest.mark.parametrize("kind", ["masked", "masked, with shared starts"])
def test_random_masking_is_not_refused_at_any_seed(kind):
    for seed in range(20):
        torch.manual_seed(seed)
        assert ids_of(KEEPING[kind][0][seed : seed + 4], 2, masked) == [0, 1, 2, 3]


def test_a_function_that_drops_samples_and_changes_the_others():
    samples = [{"x": torch.arange(12 if at == 20 else 3) + at, "y": 0} for at in range(24)]
    for index, (x, _) in indexed(DataLoader(samples, 4, collate_fn=popping)):
        assert index.tolist() == (x[:, 0] - 1000).tolist()


@pytest.mark.parametrize("padded", [False, True])
def test_a_sort_that_shows_only_after_batches_of_one_length(padded):
    lengths = [5] * 40 + [5, 6, 5, 7]
    rows = [[at + 1] * n + [0] * (9 - n) * padded for at, n in enumerate(lengths)]

    def collate(rows):
        rows = sorted(rows, key=lambda row: -np.count_nonzero(row))
        return pad_sequence([*map(torch.tensor, rows)], batch_first=True)

    assert ids_of(rows, 4, collate) == [*range(40), 43, 41, 40, 42]


def test_texts_that_are_sorted_and_tokenised():
    for index, batch in indexed(
        DataLoader(TEXTS, 8, collate_fn=lambda s: tokenise(longest_first(s)))
    ):
        assert (batch.sum(1) - 2).tolist() == [LENGTHS[at] for at in index]


def over_the_batch(samples):
    batch = by_length(samples)
    return (batch["x"] - batch["x"].float().mean()) / batch["x"].float().std(), batch["y"]


def with_order(samples):
    order = np.argsort([-len(one["x"]) for one in samples])
    return pad([samples[at] for at in order]), torch.tensor(np.argsort(order))


@pytest.mark.parametrize("size", [2, 7])
@pytest.mark.parametrize(
    "collate",
    [
        over_the_batch,
        with_order,
        lambda s: over_the_batch(s)[0],
        lambda s: pad(s[::-1])["x"] / pad(s)["x"].sum(),
        lambda s: pad(_random.sample(s, len(s)))["x"] / pad(s)["x"].sum(),
        lambda s: joined(longest_first(s)),
        lambda s: masked(longest_first(s)),
    ],
)
def test_rows_that_cannot_be_traced_are_refused(collate, size):
    with pytest.raises(InputError, match=r"function `.+` reorders.*cannot be traced.*an id"):
        ids_of(SAMPLES, size, collate)


def masked(samples):
    batch = pad(samples)
    hidden = torch.rand(batch["x"].shape) < 0.3
    return batch["x"].masked_fill(hidden, 3), batch["x"].masked_fill(~hidden, -100)


def mixup(samples):
    batch, other = pad(samples), torch.randperm(len(samples))
    return 0.7 * batch["x"] + 0.3 * batch["x"][other], batch["y"], batch["y"][other]


def used_up(samples):
    return pad([samples.pop(0) for _ in range(len(samples))])


KEEPING = {
    "padded": (SAMPLES, pad),
    "time first": (SAMPLES, partial(pad, batch_first=False)),
    "left padding": (SAMPLES, partial(pad, padding_side="left")),
    "cut": (SAMPLES, lambda s: pad(s)["x"][:, :3]),
    "masked": (SAMPLES, masked),
    "masked, with shared starts": ([{**s, "x": s["x"] - s["x"][0] + 5} for s in SAMPLES], masked),
    "mixup": (SAMPLES, mixup),
    "negatives": (SAMPLES, lambda s: (pad(s), pad(s[1:] + s[:1]))),
    "packed": (SAMPLES, lambda s: pack_sequence([one["x"] for one in s], enforce_sorted=False)),
    "joined": (SAMPLES, lambda s: torch.cat([one["x"] for one in s])),
    "graphs": (SAMPLES, lambda s: {**joined(s), "y": pad(s)["y"]}),
    "detection": (
        [(torch.rand(3, n, 5), {"boxes": torch.rand(n % 3, 4)}) for n in LENGTHS],
        lambda s: tuple(zip(*s, strict=True)),
    ),
    "scaled by the batch": (SAMPLES, lambda s: pad(s)["x"] / pad(s)["x"].max()),
    "needs two samples": (SAMPLES, lambda s: pad(s)["x"].squeeze(0)),
    "repeated": (SAMPLES, lambda s: pad(s + s)),
    "used up": (SAMPLES, used_up),
    "list": (SAMPLES, list),
    "columns": (SAMPLES, lambda s: tuple(zip(*(one.values() for one in s), strict=True))),
    "identical": (SAMPLES[:1] * 48, by_length),
    "tokenised": (TEXTS, tokenise),
    "sorted already": (longest_first(TEXTS), tokenise),
    "other labels": (TEXTS, lambda s: (tokenise(s), torch.tensor([1 - one["y"] for one in s]))),
    "inverted flags": ([one["y"] for one in SAMPLES], lambda s: 1 - torch.tensor(s)),
    "one long row": (SAMPLES, lambda s: torch.cat([one["x"] for one in s])[None]),
    "opaque": ([object() for _ in range(48)], len),
}


@pytest.mark.parametrize("size", [1, 2, 7])
@pytest.mark.parametrize("kind", KEEPING)
def test_a_function_that_keeps_the_order_raises_no_alarm(kind, size):
    samples, collate = KEEPING[kind]
    pairs = list(indexed(DataLoader(samples, size, collate_fn=collate)))
    assert torch.cat([index for index, _ in pairs]).tolist() == list(range(48))


def sorts_for_the_width(samples):
    first = list(samples)
    samples.sort(key=len)
    return torch.tensor([[1, *x] + [0] * (len(samples[-1]) - len(x)) for x in first])


def drawn(values):
    return random.Random(1).choices(values, k=48)


def relabelled(values, change):
    samples = [{**one, "y": y} for one, y in zip(TEXTS, drawn(values), strict=True)]
    return samples, lambda s: (tokenise(s), default_collate([change(one["y"]) for one in s]))


LOOKING_MOVED = {
    "clamped": (drawn([1.5, 2.5, 3.5, 4.5, 5.0]), lambda s: torch.tensor(s).clamp(max=4.5)),
    "lower case": (drawn(["Paris", "paris", "Rome", "rome"]), lambda s: [x.lower() for x in s]),
    "reversed scale": (drawn([1, 2, 3]), lambda s: 4 - torch.tensor(s)),
    "sorts for the width": ([one["x"].tolist() for one in SAMPLES], sorts_for_the_width),
    "soft labels": relabelled([0, 0.25, 0.5, 0.75, 1.0], lambda p: 1.0 - p),
    "soft pairs": relabelled([np.array([0.25, 0.75]), np.array([0.75, 0.25])], lambda p: 1 - p),
    "negated": relabelled([-0.5, 0.5], lambda y: -y),
    "swapped": relabelled("AB", {"A": "B", "B": "A"}.get),
}


@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize("kind", LOOKING_MOVED)
def test_ids_do_not_move_without_proof(kind, size):
    samples, collate = LOOKING_MOVED[kind]
    pairs = list(indexed(DataLoader(samples, size, collate_fn=collate)))
    assert torch.cat([index for index, _ in pairs]).tolist() == list(range(48))


@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize("value", [float, "w{}".format])
def test_sorted_fractions_and_words_are_followed(value, size):
    samples = [value(x / 64) for x in random.Random(0).sample(range(64), 48)]
    pairs = indexed(DataLoader(samples, size, collate_fn=sorted))
    assert all([samples[at] for at in index] == batch for index, batch in pairs)


def test_a_random_and_stateful_function_gives_the_same_batches():
    def epoch(wrap):
        torch.manual_seed(0)
        own = np.random.default_rng(0)
        loader = DataLoader(SAMPLES, 8, collate_fn=lambda s: (masked(s)[0].tolist(), own.random()))
        return list(wrap(loader)), torch.rand(1).item()

    assert epoch(iter) == epoch(lambda loader: (batch for _, batch in indexed(loader)))


class Buffered:
    """Fills one buffer again and again."""

    def __init__(self):
        self.buffer = torch.zeros(8, dtype=torch.int64)

    def __call__(self, samples):
        self.buffer[: len(samples)] = pad(samples)["x"][:, 0]
        return self.buffer[: len(samples)]


def test_a_function_that_reuses_its_buffer():
    collate = Buffered()
    for index, batch in indexed(DataLoader(SAMPLES, 8, collate_fn=collate)):
        assert (index + 100).tolist() == batch.tolist()


@pytest.mark.slow
def test_the_collators_of_transformers():
    import transformers as hf

    from tests.writer.transformers.trainer_models import make_tokenizer

    tokenizer = make_tokenizer()
    plain = [{"input_ids": [4 + (at + n) % 5 for at in range(n)]} for n in LENGTHS]
    labelled = [{**one, "labels": one["input_ids"]} for one in plain]
    for samples, make in [
        (plain, partial(hf.DataCollatorWithPadding, tokenizer, pad_to_multiple_of=8)),
        (plain, partial(hf.DataCollatorForLanguageModeling, tokenizer, seed=1)),
        (plain, hf.DataCollatorWithFlattening),
        (labelled, partial(hf.DataCollatorForSeq2Seq, tokenizer)),
        (labelled, partial(hf.DataCollatorForTokenClassification, tokenizer)),
    ]:
        for size in (2, 7):
            ids, batches = zip(*indexed(DataLoader(samples, size, collate_fn=make())), strict=True)
            assert torch.cat(ids).tolist() == list(range(48))
            for ours, theirs in zip(
                batches, DataLoader(samples, size, collate_fn=make()), strict=True
            ):
                assert torch.equal(ours["input_ids"], theirs["input_ids"])


@pytest.mark.parametrize("collate", [pad, masked, joined])
def test_an_ordinary_function_collates_few_samples_again(collate):
    sizes = []
    assert len(ids_of(SAMPLES * 80, 16, lambda s: sizes.append(len(s)) or collate(s))) == 3840
    assert sum(sizes) < 1.2 * 3840
