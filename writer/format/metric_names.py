"""What both packages check of `metrics=` before they take it for names."""

from __future__ import annotations

from typing import Any

from writer.errors import InputError
from writer.format.messages import some_of


def refuse_named_objects(metrics: Any) -> None:
    """Refuses a mapping to metric objects, whose keys would pass for the names of built-ins."""
    if not (hasattr(metrics, "keys") and hasattr(metrics, "items")):
        return
    if named := [
        key
        for key, value in metrics.items()
        if callable(value) or hasattr(value, "reduce") or hasattr(value, "compute")
    ]:
        raise InputError(
            f"metrics= maps {some_of(named)} to objects, which it cannot run, and a built-in of "
            "the same name may be another quantity. List the built-ins' names, or wrap each object "
            "in a function of a DataFrame and give that to the aggregator."
        )
