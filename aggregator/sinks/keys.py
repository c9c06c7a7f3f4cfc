"""Metric names for services that allow few characters. Names that differ stay different."""

from __future__ import annotations

import re
from collections import Counter

from aggregator.sinks.base import Delivery, digest

# With two prefixes and three digests, a key stays within MLflow's 250 characters.
_MAX_PREFIX, _MAX_METRIC = 50, 120


def keyed_numbers(delivery: Delivery, punctuation: str, *, attached: bool) -> dict[str, float]:
    """The numbers under `name/metric`, in letters, digits, `_`, `/` and `punctuation`.

    Runs that are `attached` to one run of the service are kept apart by `run/name/metric`.
    """
    result = delivery.result
    labels = [result.run] if attached and delivery.is_one_of_many_runs else []
    prefix = "".join(f"{_prefix(label, punctuation)}/" for label in [*labels, result.name])
    plain = {name: _plain(name, punctuation)[:_MAX_METRIC].rstrip("/") for name in result.metrics}
    uses = Counter(plain.values())

    def key(name: str) -> str:
        is_clear = plain[name] == name or (uses[plain[name]] == 1 and len(name) <= _MAX_METRIC)
        return prefix + (plain[name] if is_clear else _marked(plain[name], name))

    return {key(name): value for name, value in delivery.numbers.items()}


def _prefix(label: str, punctuation: str) -> str:
    # The other labels are not known here, so any that had to change is marked.
    plain = _plain(label.replace("/", "_"), punctuation)[:_MAX_PREFIX]
    return plain if plain == label else _marked(plain, label)


def _plain(name: str, punctuation: str) -> str:
    refused = re.compile(rf"[^\w{re.escape(punctuation)}]+")
    parts = (
        "_".join(filter(None, refused.split(part))).lstrip(".")  # MLflow reads a key as a path
        for part in name.replace("@", "_at_").split("/")
    )
    return "/".join(part or "_" for part in parts)


def _marked(plain: str, original: str) -> str:
    return f"{plain}_{digest(original)[:6]}"
