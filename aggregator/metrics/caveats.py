"""Lets a metric say that some samples look like another form of data than the one it scored.

    LOOKS_NORMALISED = Caveat("Every box lies within 0 to 1. Give pixels.", min_share=1)

    def statistics(rows, context):
        return {"area": areas, LOOKS_NORMALISED: largest_coordinates <= 1}

The value is computed as usual, and its note gives the text and the ids.
"""

from __future__ import annotations

from aggregator.metrics.flags import Fact, among

__all__ = ["Caveat", "among"]


class Caveat(Fact):
    """The name of a boolean statistic, and the sentence to say of the samples that have it set.

    It is said only if at least `min_share` of the samples have it. `among` narrows those.
    """

    min_share: float

    def __new__(cls, text: str, min_share: float = 0.0) -> Caveat:
        caveat = super().__new__(cls, text)
        caveat.min_share = min_share
        return caveat
