"""Makes typed columns of a scorer's answers, and refuses names that are taken."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import pyarrow as pa

from aggregator.shards.shard_file import Columns
from aggregator.shards.verdicts import CellType
from aggregator.user_metrics.scorers.calls import Answer, Cell
from aggregator.verdicts.named import Refused
from writer.format import column_types
from writer.format.columns import INDEX, Role, role_of
from writer.format.records import Layout

_RENAME = "Return it under another key, or name the scorer, as in metrics={name: scorer}."


def cells_of(scorer: str, answer: Answer) -> Mapping[str, Cell]:
    return answer if isinstance(answer, dict) else {scorer: answer}


def explain_clash(column: str, logged: Layout, others: Mapping[str, str]) -> str | None:
    """Says why a scorer cannot have this column. `others` gives other scorers' columns' owners."""
    if column in logged.columns or column in logged.batch_values:
        return "which was logged too"
    if column == INDEX or role_of(column) in (Role.WEIGHT, Role.DRAW):
        return "whose name is reserved"
    return f"and so does the scorer {others[column]!r}" if column in others else None


def check_names(scorer: str, logged: Layout, others: Mapping[str, str], answer: Answer) -> None:
    """Raises `Refused`."""
    for column in cells_of(scorer, answer):
        if why := explain_clash(column, logged, others):
            raise Refused(f"The scorer {scorer!r} gives the column {column!r}, {why}. {_RENAME}")


def to_columns(
    scorer: str, rows: Sequence[Mapping[str, Cell]]
) -> tuple[Columns, dict[str, CellType]]:
    """Gives each column and its type. What a row lacks is null. Raises `Refused`."""
    columns, types = {}, {}
    for name in dict.fromkeys(name for row in rows for name in row):
        cells = [row.get(name) for row in rows]
        kinds = {type(cell) for cell in cells if cell is not None}
        if str in kinds and len(kinds) > 1:
            raise Refused(
                f"The scorer {scorer!r} gave both text and numbers as {name!r}. "
                "Make it return one kind. If it has a version, change that too."
            )
        types[name] = _type_of(kinds)
        if types[name] in ("int", "float"):
            number = int if types[name] == "int" else float
            cells = [None if cell is None else number(cell) for cell in cells]
        columns[name] = pa.array(cells, column_types.to_arrow(types[name]))
    return columns, types


def _type_of(kinds: set[type]) -> CellType:
    if str in kinds:
        return "string"
    if float in kinds or not kinds:
        return "float"
    return "int" if int in kinds else "bool"
