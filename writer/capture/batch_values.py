"""Values that belong to a whole batch, such as a loss that the model has already averaged."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Mean:
    """A mean over the batch, or a nested dict of them. It is reported as `mean:<column>`.

    `weight` is what the mean was taken over, such as a count of tokens. The default is the
    number of samples in the batch.
    """

    value: Any
    weight: Any = None


@dataclass(frozen=True)
class Sum:
    """A total over the batch, or a nested dict of them. It is reported as `sum:<column>`."""

    value: Any
