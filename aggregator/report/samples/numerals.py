"""Writes numbers so that two different ones never read the same."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np


def exact(number: Any) -> str:
    """The shortest text that tells a NumPy number from every other of its type."""
    return str(number).removesuffix(".0")


def rounded_apart(numbers: Iterable[float], *also_from: float) -> list[str]:
    """Rounds each number to three digits, or to as many as tell it from the others."""
    values = [float(one) for one in numbers]
    distinct = np.unique([*values, *also_from]).tolist()
    texts = {}
    for at, value in enumerate(distinct):
        neighbours = distinct[max(at - 1, 0) : at] + distinct[at + 1 : at + 2]
        least = max(3, len(f"{abs(value):.0f}")) if abs(value) < 1e9 else 3
        for digits in range(least, 18):
            texts[value] = f"{value:.{digits}g}"
            if all(f"{other:.{digits}g}" != texts[value] for other in neighbours):
                break
    return [texts.get(value, "nan") for value in values]
