"""Values that belong to a whole batch, such as a loss that the model has already averaged.

No sample can be taken out of one, or weighted within it. So its result is null if a batch holds
both new and repeated samples, or if a `weight` column varies and the `Mean`'s own weight is not the
sum of the batch's. A `Sum` needs every weight to be 1.
"""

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
