"""What a column's name means: its head, its leaf name and its role.

A head is the columns under one prefix. `age/pred` has the head `age` and the leaf name `pred`, and
a column with no prefix has the head "". The leaf name gives the role.
"""

from __future__ import annotations

from enum import Enum, auto

INDEX, DRAW, WEIGHT, PRED, TARGET = "index", "draw", "weight", "pred", "target"
CLASS_SCORES = ("logits", "probs")
OUTPUTS = (*CLASS_SCORES, PRED)
# A target with this value is not scored, as in torch's cross-entropy.
IGNORED_LABEL = -100


class Role(Enum):
    """What a column is to the metrics. A `SPARE` one has no meaning of its own."""

    OUTPUT = auto()
    TARGET = auto()
    RANKING = auto()
    RELEVANCE = auto()
    VERDICT = auto()
    WEIGHT = auto()
    DRAW = auto()
    SPARE = auto()


_ROLES = {
    **dict.fromkeys(OUTPUTS, Role.OUTPUT),
    TARGET: Role.TARGET,
    "scores": Role.RANKING,
    "relevance": Role.RELEVANCE,
    "correct": Role.VERDICT,
    WEIGHT: Role.WEIGHT,
    DRAW: Role.DRAW,
}


def split_name(name: str) -> tuple[str, str]:
    """Returns the column's head and its leaf name."""
    head, _, leaf = name.rpartition("/")
    return head, leaf


def head_of(name: str) -> str:
    return split_name(name)[0]


def leaf_of(name: str) -> str:
    return split_name(name)[1]


def join_name(head: str, leaf: str) -> str:
    """Puts a column's or a metric's name under a head."""
    return f"{head}/{leaf}" if head else leaf


def role_of(name: str) -> Role:
    return _ROLES.get(leaf_of(name), Role.SPARE)


def roles_along(path: str) -> set[Role]:
    """Returns the role of each part of a path, since `target/boxes` is a piece of the target."""
    return set(map(role_of, path.split("/")))


def is_target(name: str) -> bool:
    """Tells whether the column must be the same wherever one id is logged."""
    return Role.TARGET in roles_along(name)


def describes_data(name: str) -> bool:
    """Tells whether the column comes from the dataset, and not from the model."""
    return is_target(name) or role_of(name) in (Role.RELEVANCE, Role.WEIGHT)
