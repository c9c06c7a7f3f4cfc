import math
import warnings
from itertools import combinations

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.support.jobs import evaluate, only_result
from tests.support.metric_harness import check_metrics
from writer import InputError, Writer, token_nll, top_k


@pytest.fixture
def language():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(41, 12, 30, generator=generator, dtype=torch.float64)
    labels = torch.randint(30, (41, 12), generator=generator)
    labels[torch.arange(12) > torch.randint(12, (41, 1), generator=generator)] = -100
    return logits, labels


@pytest.mark.parametrize("form", ["helper", "sums", "ragged", "masked-by-target"])
@pytest.mark.sweep
def test_perplexity(root, language, form):
    logits, labels = language
    shrunk, counted = token_nll(logits, labels, shift=True), labels[:, 1:] != -100
    columns = {
        "helper": shrunk,
        "sums": {"nll": shrunk["nll"].sum(1), "tokens": shrunk["tokens"]},
        "ragged": {"nll": [row[keep] for row, keep in zip(shrunk["nll"], counted, strict=True)]},
        "masked-by-target": {"nll": shrunk["nll"] + 9 * ~counted, "target": labels[:, 1:]},
    }[form]
    loss = cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    result = check_metrics(root, columns, {"perplexity": loss.exp().item()}, metrics=None)
    assert result.notes == {}


def test_perplexity_over_unequal_lengths(root):
    check_metrics(root, {"nll": [[math.log(2)], [math.log(8)] * 3]}, {"perplexity": 2**2.5})


def test_perplexity_from_losses_that_do_not_say_enough(root):
    assert (
        "count of `tokens`"
        in evaluate(root / "sums", {"nll": [1.0]}, "perplexity").notes["perplexity"]
    )
    padded = evaluate(root / "padded", {"nll": [[1.0, 0.0]]})
    assert padded.metrics == {"perplexity": None}
    assert "count of `tokens`" in padded.notes["perplexity"]
    assert "is negative" in evaluate(root / "log-probs", {"nll": [[-1.0, -2.0]]}).error


def test_pass_at_k_equals_counting_every_subset(root):
    rng = np.random.default_rng(0)
    problems = {f"p{n}": rng.random(rng.integers(4, 9)) < rng.random() for n in range(25)}
    expected = {
        f"pass@{k}": np.mean(
            [np.mean([any(s) for s in combinations(c, k)]) for c in problems.values()]
        )
        for k in (1, 2, 4)
    }
    columns = {
        "draw": np.concatenate([np.arange(len(correct)) for correct in problems.values()]),
        "correct": np.concatenate(list(problems.values())),
    }
    ids = [name for name, correct in problems.items() for _ in correct]
    result = check_metrics(root, columns, {**expected, "pass@5": None}, ids=ids)
    assert next(repr(n) for n in sorted(problems) if len(problems[n]) < 5) in result.notes["pass@5"]


def test_top_k_breaks_ties_as_argmax_does():
    logits = torch.randint(3, (50, 40), generator=torch.Generator().manual_seed(0)).log()
    found, (values, classes) = top_k(logits, 35), logits.sort(descending=True, stable=True)
    assert torch.equal(found["top_classes"], classes[:, :35])
    assert torch.equal(found["top_logits"], values[:, :35])


def test_top_k_gives_what_the_full_logits_give(root, language):
    logits, labels = language
    names = ["accuracy", "f1_macro", "accuracy@3"]
    full = evaluate(root / "full", {"logits": logits, "target": labels}, names, task="tokens")
    expected = {**full.metrics, "accuracy@6": None}
    check_metrics(root / "top", {**top_k(logits, 5), "target": labels}, expected, task="tokens")

    logits[3, 0, 7] = torch.nan
    broken = evaluate(root / "nan", {**top_k(logits, 5), "target": labels}, names, task="tokens")
    assert broken.metrics == dict.fromkeys(names)


def test_the_helpers_never_read_values(language):
    logits, labels = (tensor.to("meta") for tensor in language)  # reading one would raise
    assert token_nll(logits.bfloat16(), labels, shift=False)["nll"].dtype == torch.float32
    assert top_k(logits, 2)["top_classes"].shape == (41, 12, 2)
    with pytest.raises(InputError, match=r"logits \[B, T, C\] and target \[B, T\]"):
        token_nll(logits, labels[:, 1:], shift=False)


@pytest.mark.parametrize(("size", "expected"), [(10**5, 1), (100, 0)])
def test_a_column_on_course_for_tens_of_gigabytes_warns_once(root, size, expected):
    with warnings.catch_warnings(record=True) as caught, Writer(root, size=size) as writer:
        warnings.simplefilter("always")
        for number in range(4):
            writer.log([number], logits=np.zeros((1, 4, 50_000), np.float32))
    assert [str(w.message)[:42] for w in caught] == [
        "Column 'logits' is on course for 80 GB ove"
    ] * expected
    assert "Found 4 distinct samples" in only_result(root).error


def test_losses_that_disagree_with_their_count_give_no_number(root):
    nll, mask = np.array([[1.0, 1, 9, 9]]), np.array([[1, 1, 0, 0]])
    for advice, tokens in [("0 at padding", mask.sum(1)), ("mask.sum", mask)]:
        result = evaluate(root / advice, {"nll": nll, "tokens": tokens})
        assert result.metrics["perplexity"] is None
        assert advice in result.notes["perplexity"]


def test_token_nll_takes_labels_of_any_width(language):
    logits, labels = language
    narrow, wide = (token_nll(logits, one, shift=True) for one in (labels.int(), labels))
    assert torch.equal(narrow["nll"], wide["nll"])


@pytest.mark.parametrize(("perplexity", "length"), [(1.1, 40), (1.3, 8), (1.5, 12)])
def test_small_sums_are_told_from_means_by_their_growth(root, perplexity, length):
    random = np.random.default_rng(0)
    tokens = random.integers(length // 2, length * 3 // 2 + 1, 200)
    sums = random.gamma(tokens, np.log(perplexity))
    right = pytest.approx(np.exp(sums.sum() / tokens.sum()))
    result = evaluate(root / "sums", {"nll": sums, "tokens": tokens})
    assert (result.metrics["perplexity"], result.notes) == (right, {})
    means = evaluate(root / "means", {"nll": sums / tokens, "tokens": tokens})
    assert means.metrics["perplexity"] is None
    assert "perplexity(nll=mean)" in means.notes["perplexity"]
    assert only_result(root / "means", {"told": "perplexity(nll=mean)"}).metrics["told"] == right
