"""Log each rank's predictions to a shared directory, with no collectives.

    from writer import Writer, indexed

    loader = indexed(loader)
    with Writer("evals", size=len(dataset), step=epoch, model=model) as writer:
        for index, (x, y) in loader:
            writer.log(index, logits=model(x), target=y)

`aggregator watch evals` then computes the metrics. Importing this package does not import torch.
"""

from writer.api import Writer
from writer.capture.batch_values import Mean, Sum
from writer.errors import (
    EvaluationFailed,
    GatherlessError,
    InputError,
    ResultTimeout,
    SetupError,
    WriteError,
)
from writer.format.result import Result
from writer.identity.attempt_id import prefetch_job_token
from writer.loader.indexing import indexed
from writer.logits import token_nll, top_k

__all__ = [
    "EvaluationFailed",
    "GatherlessError",
    "InputError",
    "Mean",
    "Result",
    "ResultTimeout",
    "SetupError",
    "Sum",
    "WriteError",
    "Writer",
    "indexed",
    "token_nll",
    "top_k",
]

prefetch_job_token()
