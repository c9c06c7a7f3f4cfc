"""What the jobs share. Files put their steps in order, and carry their reports to the test."""

import json
import sys
from pathlib import Path

from tests.support.processes import eventually
from writer import SetupError, Writer

FOLDER = Path(sys.argv[1])
SIZE = 6


def open_writer(name="eval", **options):
    return Writer(FOLDER / "evals", size=SIZE, name=name, metrics="mean:value", **options)


def log_share(writer, value=1.0):
    ids = list(range(writer.rank, SIZE, writer.world_size))
    writer.log(ids, value=[float(value)] * len(ids))


def model_of(value):
    import torch

    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, float(value))
    return model


def evaluate(name="eval", value=1.0, **options):
    """The attempt, or the refusal. The mean of the result is `value` unless attempts are mixed."""
    try:
        with open_writer(name, **options) as writer:
            log_share(writer, value)
    except SetupError as error:
        return f"refused: {error}"
    return writer.attempt


def report(name, content=None):
    partial = FOLDER / f"{name}.partial"
    partial.write_text(json.dumps(content))
    partial.rename(FOLDER / f"{name}.json")


def reported(name):
    return (FOLDER / f"{name}.json").exists()


def wait_for(name):
    eventually(lambda: reported(name))
