"""The options that every metric takes, `group`, `pool` and `per`, and what they ask of columns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from aggregator.metrics.column_totals import paths_in
from aggregator.metrics.definition import BadGrouping, Undefined
from aggregator.metrics.metric import Metric
from writer.errors import InputError
from writer.format.column_types import FLOATS, NUMBERS, ColumnType, is_leaf, unnest
from writer.format.columns import (
    CLASS_SCORES,
    DRAW,
    INDEX,
    PRED,
    describes_data,
    head_of,
    join_name,
    leaf_of,
)
from writer.format.messages import suggest
from writer.format.records import Layout

_POOLS = ("mean", "max", "vote", "merge")
_SCORES = (*CLASS_SCORES, "scores")
_LABELS = (PRED, "top_classes")
_RANKING = ("ids", "scores", "relevance")
_CHOOSE_A_ROW = "Use pool=vote, or pool=best:<column>."


class Rule(Enum):
    """How one column's values in a group become one."""

    COMBINED = auto()  # by the pool: their mean or maximum, the chosen row's, or one merged list
    SAME = auto()  # they come from the dataset, so a difference fails the evaluation
    SAME_OR_UNDEFINED = auto()
    SAME_OR_NONE = auto()


@dataclass(frozen=True)
class Pooling:
    """How one metric's rows are pooled. Columns have their whole names.

    `by` is the column that chooses a row, for `vote` and `best`. `two_classes` are the scores
    of which `max` takes the most positive.
    """

    group: str
    how: str
    by: str | None
    rules: tuple[tuple[str, Rule], ...]
    skips_nan: bool = False
    note: str | None = None
    two_classes: tuple[str, ...] = ()
    # The options `extract` and `pattern`, if it is the extracted answers that vote.
    extraction: tuple[str | None, ...] | None = None


def parse_grouping(owner: str, key: str, written: str) -> str | None:
    """Checks one option's text. `none` cancels the config's value."""
    if written.lower() == "none":
        return None
    is_best = written.startswith("best:") and written != "best:"
    if key == "pool" and written not in _POOLS and not is_best:
        raise InputError(
            f"{owner}: pool must be {', '.join(_POOLS)} or best:<column>, but is {written!r}."
        )
    if not written:
        raise InputError(f"{owner}: {key} must name a column, or be none.")
    return written


def grouping_in_force(
    metric: Metric, own: Mapping[str, str | None], configured: Mapping[str, str | None]
) -> dict[str, str]:
    """Lays a metric's own options over those of the config that can apply to it."""
    pool = own.get("pool", configured.get("pool")) or "mean"
    can_pool = not metric.needs_one_of or bool(metric.tasks) or metric.is_users
    can_pool &= not any(task.startswith("detection") for task in metric.tasks)
    can_pool &= pool != "merge" or "retrieval" in metric.tasks or metric.is_users
    group = own.get("group", configured.get("group") if can_pool else None)
    per = own.get("per", None if metric.is_table else configured.get("per"))
    if own.get("pool") and not group:
        raise Undefined("pool= says how the rows of a group become one, so it needs group= too.")
    if per and metric.is_table:
        raise Undefined("It is a table, which per= cannot average. Use --by.")
    if per and _is_total(metric) and metric.name == "stderr":
        raise Undefined(
            "The mean of standard errors is not the error of a mean. For that of a macro average, "
            f"use --ci, or group={per} with per=none."
        )
    return {**({"group": group, "pool": pool} if group else {}), **({"per": per} if per else {})}


def typed_paths(layout: Layout) -> dict[str, tuple[str, ColumnType]]:
    """Each column, dict key and part of a tuple id, with the column that holds it and its type."""
    return {
        path: (name, leaf)
        for name, column_type in {INDEX: layout.index, **layout.columns}.items()
        for path, leaf in paths_in(name, column_type)
    }


def key_column(layout: Layout, option: str, name: str, head: str = "") -> str:
    """Finds the column that an option names, under the head first. Raises `BadGrouping`."""
    kinds = NUMBERS if option == "pool=best:" else NUMBERS | {"string"}
    usable = [
        path
        for path, (_, leaf) in typed_paths(layout).items()
        if is_leaf(leaf, kinds | {"null"}) or (path == INDEX and "string" in kinds)
    ]
    for path in (join_name(head, name), name):
        if path in usable:
            return path
    what = "number or string" if "string" in kinds else "number"
    raise BadGrouping(
        f"{option}{name} names no column with one {what} a row.{suggest(name, usable)} "
        f"Those are: {', '.join(usable[:40])}."
    )


def plan_pooling(
    metric: Metric, head: str, columns: list[str], layout: Layout, grouping: Mapping[str, str]
) -> Pooling:
    """Decides what becomes of each of `columns`. Raises `Undefined` if the pool cannot apply."""
    group = key_column(layout, "group=", grouping["group"], head)
    how, _, best = grouping["pool"].partition(":")
    types = {path: leaf for path, (_, leaf) in typed_paths(layout).items()}
    names = [name for name in columns if name != DRAW or group == DRAW]
    by, note, two_classes = None, None, tuple[str, ...]()
    if how == "best":
        by, combined = key_column(layout, "pool=best:", best, head), names
    elif how == "vote":
        names = [name for name in names if leaf_of(name) not in CLASS_SCORES]
        by, combined = _column_to_vote_on(metric, head, types), names
    elif how == "merge":
        combined = _columns_to_merge(head, names, types)
    else:
        scored = {head_of(name) for name in names if leaf_of(name) in CLASS_SCORES}
        labels = [name for name in names if leaf_of(name) in _LABELS and head_of(name) in scored]
        names = [name for name in names if name not in labels]
        combined = _columns_to_combine(metric, how, names, types, layout)
        if labels and not _needs_scores(metric):
            note = f"The scores were pooled, and {labels[0]!r} was not used. pool=vote uses it."
        if how == "max" and not _is_total(metric):
            two_classes = _with_two_classes(combined, layout)

    def rule(name: str) -> Rule:
        is_asked_for = name in combined and (how == "merge" or _is_total(metric))
        if name == group or (describes_data(name) and not is_asked_for):
            return Rule.SAME
        if name in combined:
            return Rule.COMBINED
        return Rule.SAME_OR_NONE if metric.is_users else Rule.SAME_OR_UNDEFINED

    rules = tuple((name, rule(name)) for name in names)
    skips_nan = _is_total(metric) and metric.name == "nanmean"
    return Pooling(group, how, by, rules, skips_nan, note, two_classes)


def _with_two_classes(names: list[str], layout: Layout) -> tuple[str, ...]:
    """Finds the scores of two classes that exclude each other. Raises `Undefined` for more."""
    exclusive = [n for n in names if layout.tasks.get(head_of(n)) in ("classification", "tokens")]
    if any(layout.classes.get(name, 0) > 2 for name in exclusive):
        raise Undefined(
            "pool=max takes the most positive row, and of more than two classes none is the "
            "positive one. Use pool=mean, or log each row's confidence and use pool=best:<column>."
        )
    return tuple(name for name in exclusive if layout.classes.get(name) == 2)


def _is_total(metric: Metric) -> bool:
    """Tells whether it is `mean:<column>` or one of its kind."""
    return not (metric.tasks or metric.needs_one_of or metric.is_users)


def _needs_scores(metric: Metric) -> bool:
    return CLASS_SCORES[0] in metric.needs_one_of and PRED not in metric.needs_one_of


def _column_to_vote_on(metric: Metric, head: str, types: Mapping[str, ColumnType]) -> str:
    name = join_name(head, PRED)
    if not is_leaf(types.get(name, "null"), NUMBERS | {"string"}):
        raise Undefined(f"pool=vote needs a column {name!r} with one label or answer a row.")
    if _needs_scores(metric):
        raise Undefined("It needs scores, and a vote gives only a label. Use pool=mean for it.")
    return name


def _columns_to_merge(head: str, names: list[str], types: Mapping[str, ColumnType]) -> list[str]:
    merged = [join_name(head, name) for name in _RANKING]
    if not all(name in names and unnest(types[name])[1] == 1 for name in merged[:2]):
        raise Undefined("pool=merge is for retrieval, with lists of `ids` and `scores` in a row.")
    return [name for name in merged if name in names]


def _columns_to_combine(
    metric: Metric, how: str, names: list[str], types: Mapping[str, ColumnType], layout: Layout
) -> list[str]:
    if _is_total(metric):
        return names
    for name in (name for name in names if leaf_of(name) == PRED):
        is_quantity = layout.tasks.get(head_of(name)) in (None, "regression")
        if not (is_quantity and is_leaf(unnest(types[name])[0], FLOATS)):
            raise Undefined(
                f"pool={how} needs `logits`, `probs` or a float `pred`, but {name!r} holds labels, "
                f"integers or text. {_CHOOSE_A_ROW} If it is a quantity, log it as a float."
            )
    if metric.is_users:
        return [name for name in names if is_leaf(unnest(types[name])[0], FLOATS | {"bool"})]
    if not (outputs := [name for name in names if leaf_of(name) in (*_SCORES, PRED)]):
        raise Undefined(f"It reads no scores for pool={how} to combine. {_CHOOSE_A_ROW}")
    return outputs
