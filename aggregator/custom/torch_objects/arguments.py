"""Chooses the logged column for each argument of a metric's `update`."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from typing import NamedTuple

from aggregator.custom.torch_objects.receivers import Receiver, kind_of
from aggregator.metrics.definition import Undefined
from writer.format.columns import CLASS_SCORES, DRAW, OUTPUTS, PRED, TARGET, join_name

_FOR_OUTPUT = {"preds", "pred", "prediction", "predictions", "output", "outputs", "y_pred", "y_hat"}
_FOR_TARGET = {"target", "targets", "label", "labels", "references", "y_true", "y"}
# Nothing says whether these stand for the prediction, the target or something else.
_BY_NAME_ALONE = {"value", "data", "p", "generator"}
_TARGET_KEYS = ("ms", "pan", "pan_lr")  # pan-sharpening metrics take a dict of batches
_NOT_NAMED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Argument(NamedTuple):
    """One argument, and the columns that can fill it, best first.

    `is_assumed` says that only its position suggests the columns other than its own name.
    """

    name: str
    columns: tuple[str, ...]
    is_required: bool = True
    is_positional: bool = True
    is_assumed: bool = False


def arguments_of(receiver: Receiver) -> list[Argument]:
    metric = receiver.innermost
    package, name = kind_of(metric)
    if package == "retrieval":
        return [
            Argument("preds", ("scores", *OUTPUTS)),
            Argument("target", ("relevance", TARGET)),
            *(Argument(one, (one,), is_required=False) for one in ("indexes", "ids", DRAW)),
        ]
    outputs = OUTPUTS if package in ("classification", "") else (PRED, *CLASS_SCORES)
    if name == "Perplexity":  # it takes the softmax of whatever it is given
        return [Argument("preds", ("logits",)), Argument("target", (TARGET,))]
    listed = inspect.signature(metric.update).parameters.values()
    parameters = [one for one in listed if one.kind not in _NOT_NAMED]
    if not parameters:
        return [Argument("preds", outputs), Argument("target", (TARGET,))]
    names = [one.name for one in parameters]
    if package and names[0] in _BY_NAME_ALONE:
        roles = {}
    elif names == ["imgs", "real"]:  # as in FID, whose `real` may instead be the real images
        roles = {"imgs": outputs, "real": (TARGET,)}
    elif names[0] in _FOR_TARGET:
        roles = dict(zip(names, [(TARGET,), outputs], strict=False))
    else:
        roles = dict(zip(names, [outputs, (TARGET,)], strict=False))
    arguments = []
    for one in parameters:
        is_required, is_known = one.default is one.empty, one.name in _FOR_OUTPUT | _FOR_TARGET
        takes_others = (is_required or is_known) and one.name not in CLASS_SCORES
        others = roles.get(one.name, ()) if takes_others else ()
        # The usual order holds for `pred` too, so that it is not taken before `logits`.
        columns = others if package and one.name in others else (one.name, *others)
        is_positional, is_assumed = one.kind is not one.KEYWORD_ONLY, not (package or is_known)
        arguments.append(
            Argument(one.name, (*dict.fromkeys(columns),), is_required, is_positional, is_assumed)
        )
    return arguments


def columns_needed(receiver: Receiver) -> list[str]:
    """Names the columns of which a head must have one for the metric to apply to it."""
    first = arguments_of(receiver)[0]
    # These get as far as `choose_columns`, which says what to log in their place.
    shrunk = (PRED, "probs", "nll") if receiver.kind.name == "Perplexity" else ()
    return [name for one in (*first.columns, *shrunk) for name in _spellings(receiver, one)]


def columns_read(receiver: Receiver) -> list[str] | None:
    """Names every column that the metric could take. None is any."""
    if not receiver.kind.package:
        return None
    columns = [column for one in arguments_of(receiver) for column in one.columns]
    columns += [join_name(TARGET, key) for key in _TARGET_KEYS]
    return [name for column in columns for name in _spellings(receiver, column)]


class Chosen(NamedTuple):
    """An argument's column, its name without a head, and the keys under it if it is a dict."""

    argument: Argument
    column: str
    leaf: str
    keys: tuple[str, ...]

    @property
    def columns(self) -> list[str]:
        return [join_name(self.column, key) for key in self.keys] or [self.column]


def choose_columns(receiver: Receiver, logged: Collection[str]) -> dict[str, Chosen]:
    """Finds each argument's column. Raises `Undefined`, saying what to log."""
    chosen: dict[str, Chosen] = {}
    for argument in arguments_of(receiver):
        taken = {one.column for one in chosen.values()}
        for leaf, name in ((c, n) for c in argument.columns for n in _spellings(receiver, c)):
            keys = tuple(n.removeprefix(f"{name}/") for n in logged if n.startswith(f"{name}/"))
            if (name in logged or keys) and name not in taken:
                chosen[argument.name] = Chosen(argument, name, leaf, keys)
                break
        if argument.is_required and argument.name not in chosen:
            raise Undefined(_say_what_to_log(receiver, argument))
    return chosen


def _spellings(receiver: Receiver, column: str) -> list[str]:
    """A task of a `MultitaskWrapper` is logged as `age={"pred": x}`, or as `pred={"age": x}`."""
    head = receiver.head
    return [join_name(head, column), join_name(column, head)] if head else [column]


def _say_what_to_log(receiver: Receiver, argument: Argument) -> str:
    if receiver.kind.name == "Perplexity" and argument.name == "preds":
        return (
            "Perplexity needs the whole `logits`, as [B, T, C]. The built-in `perplexity` gives "
            "the same number from the much smaller columns of `writer.token_nll`."
        )
    columns = " or ".join(f"`{join_name(receiver.head, name)}`" for name in argument.columns)
    owner = type(receiver.innermost).__name__
    return f"{owner}.update takes `{argument.name}`. Log it as the column {columns}."
