"""The options that every metric takes: `group`, `pool` and `per`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from writer.errors import InputError

_POOLS = ("mean", "max", "vote", "merge")


@dataclass(frozen=True)
class Grouping:
    """The column whose rows are pooled, how they are, and the column to average over."""

    group: str | None = None
    pool: str = "mean"
    per: str | None = None

    @staticmethod
    def of(options: Mapping[str, str | None]) -> Grouping:
        group = options.get("group")
        return Grouping(group, (group and options.get("pool")) or "mean", options.get("per"))

    @property
    def best_by(self) -> str | None:
        """The column in `pool=best:<column>`."""
        return self.pool.partition(":")[2] or None

    @property
    def options(self) -> dict[str, str]:
        """Those that are in force."""
        pooling = {"group": self.group, "pool": self.pool} if self.group else {}
        return {**pooling, "per": self.per} if self.per else pooling


def parse_grouping(owner: str, key: str, written: str) -> str | None:
    """Checks one option's text. `none` cancels the config's value."""
    if written.lower() == "none":
        return None
    if key == "pool" and written not in _POOLS and not _is_best(written):
        raise InputError(
            f"{owner}: pool must be {', '.join(_POOLS)} or best:<column>, but is {written!r}."
        )
    if not written:
        raise InputError(f"{owner}: {key} must name a column, or be none.")
    return written


def _is_best(written: str) -> bool:
    return written.startswith("best:") and written != "best:"
