"""A test set that is evaluated under the validation set's name and step."""

import pytest

from aggregator import aggregate
from tests.support.processes import cli, json_lines
from tests.writer.transformers.trainer_models import KINDS, SIZE, make, make_trainer
from writer.transformers import attach_writer


@pytest.mark.slow
def test_it_is_warned_of_and_the_validation_figure_is_kept(root, tmp_path, caplog):
    model, samples = make(next(iter(KINDS)))
    training = {"max_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    data = {"train_dataset": samples, "eval_dataset": samples}
    trainer = make_trainer(tmp_path / "out", model, arguments=training, **data)
    attach_writer(trainer, root, aggregate=False, wait=False)
    trainer.train()
    trainer.evaluate(samples[:4])
    assert caplog.text.count("Step 1 supersedes the finished evaluation of step 1") == 1
    aggregate(root)
    cli("clean", root)
    results = json_lines(cli("run", root, "--json", "--all"))
    assert [(one["step"], one["samples"]) for one in results] == [(1, SIZE), (1, 4)]
