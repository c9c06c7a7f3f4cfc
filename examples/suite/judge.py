"""A judge for the capitals. It stands in for a call to a larger model."""

from typing import Any

from aggregator import Scorer


def names_the_city(sample: dict[str, Any]) -> bool:
    return sample["target"].lower() in sample["pred"].lower()


judge = Scorer(names_the_city, higher_is_better=True)
