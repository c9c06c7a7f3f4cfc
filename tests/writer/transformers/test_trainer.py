import json
import math
import os
import sys

import pytest
import torch
import transformers as hf

from aggregator import aggregate
from examples import transformers_trainer
from tests.support.jobs import only_result
from tests.support.processes import REPOSITORY, run, torchrun
from tests.writer.transformers import own_function, trainer_job
from tests.writer.transformers.trainer_models import (
    BERT,
    KINDS,
    SIZE,
    Stream,
    collate,
    make,
    make_tokenizer,
    make_trainer,
)
from writer import EvaluationFailed, InputError
from writer.transformers import attach_writer

TIMINGS = ("_runtime", "_per_second", "_time")


def close(value):
    return pytest.approx(value, rel=1e-5)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """The plain Trainer in one process. With one batch, the model's own loss is the true mean."""
    outputs = {}
    for kind in KINDS:
        model, samples = make(kind)
        whole = {"per_device_eval_batch_size": SIZE}
        trainer = make_trainer(tmp_path_factory.mktemp(kind), model, arguments=whole)
        trainer.model_accepts_loss_kwargs = False  # or 4.57 gives a causal model a wrong divisor
        outputs[kind] = trainer.predict(samples)
    return outputs


@pytest.fixture(scope="module", params=[3, 2])
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    torchrun(request.param, "-m", trainer_job.__name__, folder, cwd=REPOSITORY)
    told = [json.loads((folder / f"seen-{rank}.json").read_text()) for rank in range(request.param)]
    told = [{k: v for k, v in one.items() if not k.endswith(TIMINGS)} for one in told]
    assert all(one == told[0] for one in told)
    return told[0], folder / "evals"


def accuracy_of(output, shift=False):
    logits = output.predictions
    pred, labels = (logits[0] if isinstance(logits, tuple) else logits).argmax(-1), output.label_ids
    if shift:
        pred, labels = pred[:, :-1], labels[:, 1:]
    return (pred == labels)[labels != -100].mean()


@pytest.mark.slow
class TestInAJob:
    def test_each_kind_of_model_matches_the_plain_trainer(self, job, stock):
        seen, root = job
        for kind, output in stock.items():
            loss = output.metrics["test_loss"]
            assert seen[f"{kind}_loss"] == close(loss), kind
            result = only_result(root / kind)
            assert (result.samples, result.duplicates, result.coverage) == (SIZE, 0, "verified")
            if kind not in ("regression", "multilabel"):
                assert seen[f"{kind}_accuracy"] == accuracy_of(output, kind == "causal"), kind
            if kind in ("masked", "causal", "shifted", "seq2seq"):
                assert math.log(seen[f"{kind}_perplexity"]) == close(loss), kind
                assert set(result.to_pandas()) == {"index", "nll", "tokens", "pred", "target"}
        assert seen["regression_mse"] == close(seen["regression_loss"])
        assert only_result(root / "multilabel").tasks == {"": "multilabel"}

    @pytest.mark.parametrize("job", [3], indirect=True)
    def test_compute_metrics_gives_what_it_does_in_the_plain_trainer(self, job, tmp_path):
        plain = own_function.evaluate_all(tmp_path, lambda trainer: None)
        assert plain["included_predictions_padding"] > 0
        assert plain["spans_predictions_type"] == "tuple"
        assert "w" in plain["generation_text"]
        for rank in range(3):
            found = json.loads((job[1].parent / f"own-{rank}.json").read_text())
            assert found.keys() == plain.keys()
            for key in (key for key in plain if not key.endswith((*TIMINGS, "_loss"))):
                value = plain[key]
                near = (
                    pytest.approx(value, rel=1e-5, nan_ok=True) if type(value) is float else value
                )
                assert found[key] == near, key

    def test_no_way_of_loading_changes_the_numbers(self, job):
        seen, root = job
        for name in [*trainer_job.LOADERS, "stream", "named"]:
            for metric in ("loss", "accuracy", "perplexity"):
                assert seen[f"{name}_{metric}"] == close(seen[f"causal_{metric}"]), name
            assert only_result(root / name).duplicates == 0, name
        assert only_result(root / "named").to_pandas()["index"][12] == "doc-12"
        assert math.log(seen["random-masks_perplexity"]) == close(seen["random-masks_loss"])

    def test_generation(self, job, stock):
        seen, root = job
        (model, samples), tokenizer = make("seq2seq"), make_tokenizer()
        inputs = collate(samples)
        del inputs["labels"]
        tokens = model.generate(**inputs, max_new_tokens=4)
        texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
        frame = only_result(root / "generation").to_pandas()
        assert list(frame["pred"]) == texts
        assert len(set(texts)) > 1
        assert list(frame["target"]) == [tokenizer.decode(one["labels"]) for one in samples]
        assert seen["generation_loss"] == close(stock["seq2seq"].metrics["test_loss"])
        assert seen["generation_rouge1"] > 0

    def test_a_subclass_keeps_its_loss(self, job):
        assert job[0]["subclass_loss"] == close(2 * job[0]["classification_loss"])
        assert job[0]["subclass-stream_loss"] == close(job[0]["eleven_loss"])

    def test_datasets_stay_apart(self, job):
        seen, root = job
        assert [only_result(root / name).samples for name in ("sets_all", "sets_few")] == [SIZE, 5]
        assert seen["sets_all_loss"] == close(seen["classification_loss"]) != seen["sets_few_loss"]

    def test_without_waiting_the_result_comes_later(self, job):
        seen, root = job
        assert "later_loss" not in seen
        assert only_result(root / "later").metrics["mean:loss"] == seen["classification_loss"]

    def test_every_rank_hears_of_a_time_out_or_failure(self, job):
        assert job[0]["unwatched"].startswith("ResultTimeout")
        assert job[0]["impossible"].startswith("EvaluationFailed")

    def test_early_stopping_and_the_best_model(self, job):
        assert job[0]["stopped"] == [3, 1, job[0]["classification_accuracy"]]


@pytest.mark.slow
def test_the_example(tmp_path):
    done = torchrun(2, transformers_trainer.__file__, tmp_path)
    results = aggregate(tmp_path / "evals")
    assert [(one.samples, one.world_size) for one in results] == [(101, 2)] * 3
    assert f"best F1: {max(one.metrics['f1_macro'] for one in results)}" in done.stdout


def attached(root, model, writing=None, **options):
    trainer = make_trainer(root.parent / "checkpoints", model, **options)
    attach_writer(trainer, root, **{"wait": False, "aggregate": False, **(writing or {})})
    return trainer


def test_predict_without_labels_keeps_nothing_and_writes_everything(root, tmp_path, stock):
    model, samples = make("classification")
    trainer = make_trainer(tmp_path, model)
    writers = attach_writer(trainer, root, wait=False, aggregate=False)
    output = trainer.predict([{k: one[k] for k in one if k != "labels"} for one in samples])
    assert (output.predictions, output.label_ids) == (None, None)
    aggregate(root)
    logits = [list(row) for row in writers["test"].result(0).to_pandas()["logits"]]
    torch.testing.assert_close(torch.tensor(logits).numpy(), stock["classification"].predictions)


def test_a_decoder_s_prompt_is_not_part_of_its_prediction(root):
    (model, samples), tokenizer = make("causal"), make_tokenizer()
    prompts = [{"input_ids": one["input_ids"][:3]} for one in samples]
    attached(
        root,
        model,
        kind=hf.Seq2SeqTrainer,
        arguments={"predict_with_generate": True},
        processing_class=tokenizer,
        data_collator=hf.default_data_collator,
    ).predict(prompts, max_new_tokens=2)
    tokens = model.generate(**hf.default_data_collator(prompts), max_new_tokens=2)[:, 3:]
    texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    assert list(only_result(root).to_pandas()["pred"]) == texts


def test_the_loss_alone(root, stock):
    model, samples = make("causal")
    attached(root, model, arguments={"prediction_loss_only": True}).evaluate(samples)
    assert only_result(root).metrics == {"mean:loss": close(stock["causal"].metrics["test_loss"])}


def test_an_unusual_model_needs_columns(root):
    model = hf.BertForQuestionAnswering(hf.BertConfig(**BERT))
    span = {"start_positions": torch.tensor(0), "end_positions": torch.tensor(2)}
    samples = [{"input_ids": one["input_ids"], **span} for one in make("causal")[1]]
    with pytest.raises(InputError, match=r"BertForQuestionAnswering.*columns="):
        attached(root / "bare", model).evaluate(samples)
    assert "columns=" in only_result(root / "bare").error

    def starts(batch, outputs):
        return {"pred": outputs[0].argmax(-1), "target": batch["start_positions"]}

    attached(root / "told", model, {"columns": starts}).evaluate(samples)
    right = model(collate(samples)["input_ids"]).start_logits.argmax(-1) == 0
    assert only_result(root / "told").metrics["accuracy"] == right.sum().item() / SIZE


def test_wrong_set_ups_say_what_to_change(root):
    model, samples = make("classification")
    with pytest.raises(InputError, match=r"no 'uid'.*id_column="):
        attached(root, model, {"id_column": "uid"}).evaluate(Stream(samples))
    with pytest.raises(InputError, match="'dispatch_batches': False"):
        attached(root, model).evaluate(Stream([{**one, "id": "a"} for one in samples]))
    with pytest.raises(InputError, match="must return a dict"):
        attached(root, model, {"columns": lambda batch, outputs: None}).evaluate(samples)
    with pytest.raises(InputError, match="wait=False"):
        attached(root, model, arguments={"metric_for_best_model": "accuracy"})
    with pytest.raises(InputError, match="does not take step"):
        attached(root, model, {"step": 3})
    with pytest.raises(InputError, match="Build the trainer first"):
        attach_writer(hf.Trainer, root)
    model, samples = make("seq2seq")
    generating = {"kind": hf.Seq2SeqTrainer, "arguments": {"predict_with_generate": True}}
    with pytest.raises(InputError, match="processing_class=tokenizer"):
        attached(root, model, **generating).evaluate(samples, max_new_tokens=1)


def test_compute_metrics_is_not_called(root):
    (model, samples), calls = make("classification"), []
    with pytest.warns(UserWarning, match="compute_metrics will not be called"):
        trainer = attached(root, model, compute_metrics=calls.append)
    trainer.evaluate(samples)
    assert (calls, only_result(root).samples) == ([], SIZE)


@pytest.mark.slow
def test_a_null_metric_cannot_choose_the_best_model(root):
    model, samples = make("classification")
    writing = {"wait": True, "aggregate": True, "metrics": ["rmse"]}
    trainer = attached(root, model, writing, arguments={"metric_for_best_model": "rmse"})
    with pytest.raises(EvaluationFailed, match=r"eval_rmse is metric_for_best_model.*regression"):
        trainer.evaluate(samples)


@pytest.mark.slow
@pytest.mark.fresh
def test_importing_it_imports_no_library():
    code = "import sys, writer.transformers; print({'torch', 'transformers'} & set(sys.modules))"
    assert run([sys.executable, "-c", code]).stdout.strip() == "set()"


@pytest.mark.slow
def test_the_best_model_is_filed_under_its_own_step(root, tmp_path):
    model, samples = make("classification")
    each_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 2}
    # With no learning, the first checkpoint stays the best.
    arguments = {**each_epoch, "load_best_model_at_end": True, "learning_rate": 0.0}
    trainer = make_trainer(
        tmp_path, model, arguments=arguments, train_dataset=samples, eval_dataset=samples
    )
    writers = attach_writer(trainer, root)
    trainer.train()
    assert writers["eval"].result().step == 4
    trainer.evaluate()
    assert writers["eval"].result().step == 2


def test_a_declared_task_does_not_stop_unlabelled_prediction(root, tmp_path):
    model, samples = make("classification")
    trainer = make_trainer(tmp_path, model)
    attach_writer(
        trainer, root, task="classification", metrics="accuracy", wait=False, aggregate=False
    )
    trainer.predict([{k: v for k, v in one.items() if k != "labels"} for one in samples])
    result = only_result(root)
    assert (result.samples, result.metrics) == (SIZE, {})


def test_samples_of_two_rows_have_only_their_loss(root, tmp_path):
    model, samples = make("causal")
    trainer = make_trainer(tmp_path, model, data_collator=lambda some: collate(some * 2))
    attach_writer(trainer, root, wait=False, aggregate=False)
    trainer.evaluate(samples)
    assert only_result(root).metrics == {"mean:loss": close(model(**collate(samples)).loss.item())}


def test_packed_samples_are_named_as_the_cause(root, tmp_path):
    model, samples = make("causal")
    samples = [{"input_ids": one["input_ids"].tolist()} for one in samples]
    trainer = make_trainer(tmp_path, model, data_collator=hf.DataCollatorWithFlattening())
    attach_writer(trainer, root, wait=False, aggregate=False)
    with pytest.raises(InputError, match=r"1 rows for 4 samples.*packs samples"):
        trainer.evaluate(samples)


@pytest.mark.parametrize("wrap", [list, Stream])
def test_a_collator_that_sorts(root, stock, wrap):
    def by_length(samples):
        return collate(sorted(samples, key=lambda one: -len(one["input_ids"])))

    model, samples = make("classification")
    attached(root, model, data_collator=by_length).evaluate(wrap(samples))
    logits = torch.tensor([list(row) for row in only_result(root).to_pandas()["logits"]])
    torch.testing.assert_close(logits.numpy(), stock["classification"].predictions)


@pytest.mark.parametrize("wrap", [list, Stream])
def test_persistent_workers_serve_every_evaluation(root, wrap):
    def with_process_id(samples):
        (root.parent / f"{os.getpid()}.pid").touch()
        return collate(samples)

    model, samples = make("classification")
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    options = {"eval_dataset": wrap(samples), "data_collator": with_process_id}
    trainer = attached(root, model, arguments=workers, **options)
    trainer.evaluate()
    trainer.evaluate()
    assert len(list(root.parent.glob("*.pid"))) == 1


def test_a_prediction_step_may_return_the_model_s_output(root, stock):
    class Whole(hf.Trainer):
        @torch.no_grad()
        def prediction_step(self, model, inputs, *args, **kwargs):
            output = model(**inputs)
            return output.loss, output, None

    model, samples = make("classification")
    attached(root, model, kind=Whole).evaluate(samples)
    assert only_result(root).metrics["accuracy"] == accuracy_of(stock["classification"])


@pytest.mark.slow
def test_names_that_cannot_work_are_refused_before_training(root):
    model, own = make("classification")[0], {"wait": True, "aggregate": True}
    with pytest.raises(InputError, match="Unknown metric 'acuracy'"):
        attached(root, model, {**own, "metrics": "acuracy"})
    with pytest.raises(InputError, match=r"metric_for_best_model='f1' is not.*'f1_macro'"):
        attached(root, model, own, arguments={"metric_for_best_model": "f1"})
    attached(root, model, own, arguments={"metric_for_best_model": "eval_wiki_f1_macro"})
