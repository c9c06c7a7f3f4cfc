"""A worker that joins earlier work does a few samples again, and is refused if they changed."""

import asyncio
import logging
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.utils import data

from aggregator import aggregate
from tests.support.jobs import only_result
from tests.support.resuming import attempt_of
from writer import InputError, Mean, Writer
from writer.format.resumable.ledger import Ledger
from writer.storage.folder import Folder

pytestmark = pytest.mark.usefixtures("fast_heartbeats")
SIZE = 100
CHANGED = "The model, the prompt or the data has changed"


def right(ids):
    return {"pred": [f"answer {one}" for one in ids], "target": [f"answer {one}" for one in ids]}


def wrong(ids):
    return {**right(ids), "pred": [f"Sure! {one}" for one in ids]}


def plain(writer, model, stop, batch_size):
    seen = []
    for ids in writer.remaining(range(SIZE), batch_size=batch_size):
        writer.log(ids, **model(ids))
        seen += ids
        if len(seen) >= stop:
            break
    return seen


def in_lockstep(writer, model, stop, batch_size):
    batches = list(writer.remaining(range(SIZE), batch_size=batch_size, lockstep=True))
    for ids in batches:
        writer.log(ids, **model(ids))
    return [one for ids in batches for one in ids]


def from_coroutines(writer, model, stop, batch_size):
    seen, shared, draw = [], writer.remaining(range(SIZE), batch_size=batch_size), random.Random(0)

    async def ask():
        for ids in shared:
            for _ in range(draw.randrange(9)):
                await asyncio.sleep(0)
            writer.log(ids, **model(ids))
            seen.extend(ids)

    async def main():
        await asyncio.gather(*(ask() for _ in range(12)))

    asyncio.run(main())
    return seen


def from_a_loader(writer, model, stop, batch_size):
    seen = []
    for index, _ in writer.remaining(data.DataLoader(range(SIZE), batch_size)):
        writer.log(index, **model(index.tolist()))
        seen += index.tolist()
    return seen


LOOPS = [plain, in_lockstep, from_coroutines, from_a_loader]


def evaluate(root, model, loop=plain, stop=10**9, batch_size=4, **options):
    with Writer(root, size=SIZE, **{"resume": "v1", "metrics": "exact_match", **options}) as writer:
        return loop(writer, model, stop, batch_size)


def stored(root):
    ledger = Ledger(Folder.at(attempt_of(root)))
    ledger.refresh()
    return sorted(ledger.done), sum(one.shard.rows for one in ledger.shards.values())


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("done", [40, SIZE])
def test_a_fixed_prompt_is_refused_and_adds_no_row(root, loop, done):
    evaluate(root, wrong, stop=done)
    before = stored(root)
    with pytest.raises(InputError, match=CHANGED) as refusal:
        evaluate(root, right, loop)
    assert stored(root) == before
    message = str(refusal.value)
    sample = message.split("For id ")[1].split()[0]
    assert f"was 'Sure! {sample}', and is now 'answer {sample}'" in message
    assert "give resume= a new value" in message
    assert "recheck=False" in message
    evaluate(root, right, loop, resume="v2")
    assert only_result(root).metrics == {"exact_match": 1.0}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("done", [40, SIZE])
def test_an_unchanged_model_goes_on_and_its_copies_are_not_stored(root, loop, done):
    evaluate(root, right, stop=done)
    evaluate(root, right, loop)
    result = only_result(root)
    assert stored(root) == (list(range(SIZE)), SIZE)
    assert (result.metrics, result.duplicates, result.redone) == ({"exact_match": 1.0}, 0, 0)


@pytest.mark.parametrize("batch_size", [1, 4, 8, 50])
def test_a_repeatable_model_pays_for_8_samples_and_a_first_worker_for_none(root, batch_size):
    assert len(evaluate(root, right, batch_size=batch_size)) == SIZE
    assert len(evaluate(root, right, batch_size=batch_size)) == 8


def test_the_same_process_is_checked_too_and_gets_no_result(root):
    evaluate(root, wrong)
    aggregate(root)
    writer = Writer(root, size=SIZE, resume="v1")
    with pytest.raises(InputError, match=CHANGED):
        plain(writer, right, SIZE, 4)
    for go_on in (lambda: writer.log([0], **right([0])), writer.close, lambda: writer.result(5)):
        with pytest.raises(InputError, match=CHANGED):
            go_on()


def test_data_that_is_listed_in_another_order_is_refused(root):
    evaluate(root, right, stop=40)
    order = random.Random(0).sample(range(SIZE), SIZE)
    with pytest.raises(InputError, match=CHANGED):
        evaluate(root, lambda ids: right([order[one] for one in ids]))


def test_another_task_of_the_same_size_is_refused_even_from_a_model_that_samples(root):
    draw = random.Random(0)

    def task(name):
        return lambda ids: {
            "pred": [str(draw.random()) for _ in ids],
            "target": [f"{name} {one}" for one in ids],
        }

    evaluate(root, task("arithmetic"))
    evaluate(root, task("arithmetic"))
    with pytest.raises(InputError, match="another 'target'"):
        evaluate(root, task("capitals"))


@pytest.mark.parametrize("value", ["", "  ", {}, []])
def test_an_empty_value_is_refused(root, value):
    with pytest.raises(InputError, match="is empty"):
        Writer(root, size=SIZE, resume=value)
    assert not root.exists()


def test_opening_says_the_value_and_what_is_done_in_one_line(root, caplog):
    evaluate(root, right, stop=40)
    caplog.clear()
    with caplog.at_level(logging.WARNING):
        evaluate(root, right)
    (line,) = caplog.messages
    assert line.startswith('resume="v1": 40 of 100 samples are done')


def test_recheck_false_goes_on_regardless(root):
    evaluate(root, wrong, stop=40)
    assert len(evaluate(root, right, recheck=False)) == 60
    assert only_result(root).metrics == {"exact_match": 0.6}


def test_recheck_names_the_columns_to_compare(root):
    evaluate(root, wrong, stop=40)
    with pytest.raises(InputError, match="another 'pred'"):
        evaluate(root, right, recheck=["pred"])
    with pytest.raises(InputError, match=r"names 'perd'.*'pred', 'target'"):
        evaluate(root, right, recheck=["perd"])
    evaluate(root, right, recheck=["target"])
    assert only_result(root).metrics == {"exact_match": 0.6}


def test_a_host_a_mean_a_timing_and_padding_are_no_change(root):
    draw = random.Random(0)

    def on(host, width):
        return lambda ids: {
            **right(ids),
            "host": [host] * len(ids),
            "seconds": [draw.random() for _ in ids],
            "tokens": np.array([[one, 7] + [0] * width for one in ids]),
            "loss": Mean(float(width)),
        }

    evaluate(root, on("node-1", 2), stop=40)
    evaluate(root, on("node-2", 5))
    assert only_result(root).state == "complete"


def test_a_spare_column_that_has_changed_is_a_change(root):
    def asked(prompt):
        return lambda ids: {**right(ids), "prompt": [f"{prompt} {one}" for one in ids]}

    evaluate(root, asked("Q:"), stop=40)
    with pytest.raises(InputError, match="another 'prompt'"):
        evaluate(root, asked("Question:"))


@pytest.mark.parametrize("done", [1, 2, 5])
def test_a_change_is_noticed_after_very_few_samples(root, done):
    evaluate(root, wrong, stop=done, batch_size=1)
    with pytest.raises(InputError, match=CHANGED):
        evaluate(root, right, batch_size=1)


def test_a_model_that_samples_under_one_seed_is_unchanged(root):
    """The generator is at another place when a sample is done again."""

    def seeded():
        draw = random.Random(0)
        return lambda ids: {**right(ids), "pred": [draw.choice("ab") for _ in ids]}

    evaluate(root, seeded(), stop=60)
    evaluate(root, seeded())
    assert only_result(root).state == "complete"


def test_with_draws_a_change_is_refused_and_no_change_is_not(root):
    def run(model, stop):
        with Writer(root, size=SIZE, draws=3, resume="v1") as writer:
            for count, ids in enumerate(writer.remaining(range(SIZE), batch_size=4)):
                for draw in range(3):
                    writer.log(ids, draw=[draw] * len(ids), **model(ids))
                if count == stop:
                    break

    run(wrong, 9)
    with pytest.raises(InputError, match=CHANGED):
        run(right, None)
    run(wrong, None)
    assert stored(root) == (list(range(SIZE)), 3 * SIZE)


def test_requests_that_fail_during_the_check_are_no_change(root):
    evaluate(root, right, stop=40)
    with Writer(root, size=SIZE, resume="v1", metrics="exact_match") as writer:
        for number, ids in enumerate(writer.remaining(range(SIZE))):
            if number >= 3:
                writer.log(ids, **right(ids))
    assert only_result(root).metrics == {"exact_match": 1.0}


NOT_CHECKED = "Could not check that nothing has changed"


def warming_up(model, failures, as_none):
    """Logs like a client whose first requests fail."""

    def loop(writer, *_):
        for number, ids in enumerate(writer.remaining(range(SIZE))):
            if number >= failures:
                writer.log(ids, **model(ids))
            elif as_none:
                writer.log(ids, **{**model(ids), "pred": [None]})

    return loop


@pytest.mark.parametrize(("failures", "as_none"), [(8, True), (8, False), (64, False), (80, True)])
def test_a_check_whose_requests_fail_is_made_again(root, failures, as_none):
    evaluate(root, wrong, stop=40, batch_size=1)
    before = stored(root)
    with pytest.raises(InputError, match=CHANGED):
        evaluate(root, None, warming_up(right, failures, as_none))
    assert stored(root) == before
    evaluate(root, None, warming_up(wrong, failures, as_none))
    assert stored(root) == (list(range(SIZE)), SIZE)


@pytest.mark.parametrize("done", [40, 96, SIZE])
def test_a_loop_that_skips_the_check_gets_no_number_and_loses_little(root, done):
    evaluate(root, wrong, stop=done)
    before, logged = stored(root), []

    def skipping(writer, *_):
        for ids in writer.remaining(range(SIZE)):
            if ids[0] not in writer.done:
                logged.append(ids)
                writer.log(ids, **right(ids))

    with pytest.raises(InputError, match=NOT_CHECKED):
        evaluate(root, None, skipping)
    assert stored(root) == before
    assert len(logged) < 50


def test_a_change_is_noticed_however_many_shards_have_no_answer(root, monkeypatch):
    monkeypatch.setattr("writer.resume.recheck._MOST_SHARDS", 1)
    monkeypatch.setattr(random.Random, "expovariate", lambda self, rows: -rows)  # longest first
    for ids, pred in [([0, 1], None), ([2, 3], None), ([4], "Sure!")]:
        with Writer(root, size=SIZE, resume="v1") as writer:
            writer.log(ids, **{**right(ids), "pred": [pred] * len(ids)})
    with pytest.raises(InputError, match=CHANGED):
        evaluate(root, right)


def test_copies_that_are_logged_only_once_pass_only_if_they_agree(root):
    def keyed_by_id(writer, model, *_):
        ids = sorted({one for (one,) in writer.remaining(range(SIZE))})
        writer.log(ids, **model(ids))

    evaluate(root, wrong, stop=40)
    with pytest.raises(InputError, match=NOT_CHECKED):
        evaluate(root, right, keyed_by_id)
    evaluate(root, wrong, keyed_by_id)
    assert stored(root) == (list(range(SIZE)), SIZE)


def sampled(ids, draw=random.Random(0)):  # noqa: B008
    return {**right(ids), "pred": [str(draw.random()) for _ in ids]}


@pytest.mark.parametrize("new", [3, 30])
def test_one_request_of_the_check_that_never_returns_holds_no_rows_back(root, new):
    evaluate(root, sampled, stop=40, batch_size=1)
    writer, logged = Writer(root, size=SIZE, resume="v1"), 0
    for number, ids in enumerate(loop := writer.remaining(range(SIZE))):
        if number != 3:
            writer.log(ids, **sampled(ids))
            if (logged := logged + (ids[0] not in writer.done)) == new:
                break
    assert writer._member.gate.is_open == (new == 30)
    writer.abort(KeyboardInterrupt())
    assert len(stored(root)[0]) == 40 + new
    del loop


@pytest.mark.parametrize("loop", [plain, from_coroutines])
def test_a_prompt_shows_a_change_in_a_few_sampled_answers(root, loop):
    def asked(prompt):
        return lambda ids: {**sampled(ids), "prompt": [f"{prompt} {one}" for one in ids]}

    evaluate(root, asked("Q:"), stop=6, batch_size=1)
    with pytest.raises(InputError, match="another 'prompt'"):
        evaluate(root, asked("Question:"), loop, batch_size=1)


def tokens_of(one):
    return [one + 3 * at for at in range(1, 5 + one % 9)]


def padded_after(ids):
    """A model's answer at a padded place is anything."""
    width = max(len(tokens_of(one)) for one in ids)
    return {"tokens": np.array([[*tokens_of(one), *range(7, 40)][:width] for one in ids])}


def padded_around(ids):
    before, after = max(one % 5 for one in ids), max(len(tokens_of(one)) for one in ids)
    rows = [[0] * (before - one % 5) + [1] * (one % 5) + tokens_of(one) for one in ids]
    return {"tokens": np.array([row + [0] * (before + after - len(row)) for row in rows])}


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("model", [padded_after, padded_around])
def test_less_padding_in_a_smaller_batch_is_no_change(root, model, batch_size):
    evaluate(root, model, stop=64, batch_size=8, metrics=None)

    def other(ids):
        return {"tokens": model(ids)["tokens"] * 2}

    with pytest.raises(InputError, match=CHANGED):
        evaluate(root, other, batch_size=batch_size, metrics=None)
    evaluate(root, model, batch_size=batch_size, metrics=None)
    assert len(stored(root)[0]) == SIZE


@pytest.mark.parametrize(("dtype", "is_refused"), [(np.float32, True), (np.float16, False)])
def test_a_smaller_batch_excuses_2_percent_only_in_what_had_16_bits(root, dtype, is_refused):
    def scaled(by):
        return lambda ids: {"nll": (by * np.sqrt(np.add(ids, 0.1))).astype(dtype).astype(float)}

    evaluate(root, scaled(1), stop=64, metrics=None)
    with pytest.raises(InputError, match=CHANGED) if is_refused else nullcontext():
        evaluate(root, scaled(1.02), batch_size=2, metrics=None)
    assert len(stored(root)[0]) == (64 if is_refused else SIZE)


def test_only_a_mean_is_refused_at_once_unless_model_or_recheck_is_given(root, caplog):
    def mean(ids):
        return {"loss": Mean(1.0)}

    with pytest.raises(InputError, match="Log one value for each sample, or pass model="):
        evaluate(root, mean, metrics=None)
    assert len(evaluate(root, mean, stop=20, metrics=None, recheck=False)) == 20
    with pytest.raises(InputError, match="could not notice that the model has changed"):
        evaluate(root, mean, metrics=None)
    with Writer(root, size=SIZE, resume="v1", model=torch.nn.Linear(1, 1)) as writer:
        assert len(plain(writer, mean, SIZE, 4)) == 80
    assert "only the weights are checked" in caplog.messages[-1]


def test_a_second_loop_tries_a_failed_sample_once_more(root):
    writer, tries = Writer(root, size=SIZE, resume="v1"), []
    for _ in range(3):
        for ids in writer.remaining(range(SIZE)):
            tries.extend(ids) if ids == [3] else writer.log(ids, **right(ids))
    assert tries == [3] * 3
    with pytest.warns(UserWarning, match="yielded the ids 3,"):
        writer.close()


def test_threads_share_the_loop(root):
    def from_threads(writer, model, *_):
        left = writer.remaining(range(SIZE))
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda _: [writer.log(ids, **model(ids)) for ids in left], range(8)))

    evaluate(root, wrong, stop=40)
    with pytest.raises(InputError, match=CHANGED):
        evaluate(root, right, from_threads)
    evaluate(root, wrong, from_threads)
    assert stored(root) == (list(range(SIZE)), SIZE)


def by_token_budget():
    lengths, batches = random.Random(0).choices(range(1, 9), k=SIZE), [[]]
    for at in sorted(range(SIZE), key=lengths.__getitem__):
        if lengths[at] * (len(batches[-1]) + 1) > 24:
            batches.append([])
        batches[-1].append(at)
    return batches


class Budget:
    """A batch sampler."""

    def __iter__(self):
        return iter(by_token_budget())


@pytest.mark.parametrize("lockstep", [False, True])
@pytest.mark.parametrize("form", ["ids", "loader", "batch sampler"])
def test_the_callers_own_batches_are_kept_and_never_exceeded(root, form, lockstep):
    batches, seen = by_token_budget(), []
    source = {
        "ids": {"source": range(SIZE), "batches": batches},
        "loader": {"source": data.DataLoader(range(SIZE)), "batches": batches},
        "batch sampler": {"source": data.DataLoader(range(SIZE), batch_sampler=Budget())},
    }[form]

    def run(model, stop):
        with Writer(root, size=SIZE, resume="v1", metrics="exact_match") as writer:
            for item in writer.remaining(**source, lockstep=lockstep):
                ids = item if form == "ids" else item[0].tolist()
                writer.log(ids, **model(ids))
                assert any(set(ids) <= set(batch) for batch in batches)
                seen.extend([ids] * (ids[0] not in writer.done))
                if len(seen) == stop:
                    break

    run(right, 8)
    with pytest.raises(InputError, match=CHANGED):
        run(wrong, None)
    run(right, None)
    assert sorted(seen) == sorted(batches)
    assert only_result(root).metrics == {"exact_match": 1.0}


class Reshuffling:
    def __iter__(self):
        order = random.sample(range(SIZE), SIZE)
        return (order[at : at + 10] for at in range(0, SIZE, 10))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (range(SIZE), {"batches": [range(SIZE - 1)]}, "each position from 0 to 99 once"),
        (range(SIZE), {"batches": [range(SIZE), [0]]}, "each position from 0 to 99 once"),
        (range(SIZE), {"batches": [["a"]]}, "lists of positions"),
        (range(SIZE), {"batches": range(SIZE)}, "lists of positions"),
        (range(SIZE), {"batches": [range(SIZE)], "batch_size": 2}, "either"),
        (data.DataLoader(range(SIZE), batch_sampler=Reshuffling()), {}, "same way every time"),
    ],
)
def test_batches_that_cannot_be_shared_are_refused(root, source, options, message):
    with Writer(root, size=SIZE, resume="v1") as writer, pytest.raises(InputError, match=message):
        writer.remaining(source, **options)
