"""Saves what calling a function may advance: random generators, and its object's attributes."""

from __future__ import annotations

import gc
import random
from collections.abc import Callable
from functools import partial
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

_MAX_OBJECTS, _MAX_IN_ONE = 2000, 100


def save_state(function: Callable[..., Any]) -> Callable[[], object]:
    """Returns a call that puts the state back as it is now."""
    import torch

    steps: list[Callable[[], object]] = []
    inner = getattr(function, "data_collator", function)  # the Trainer wraps it
    if type(own := getattr(getattr(inner, "__self__", inner), "__dict__", None)) is dict:
        steps.append(partial(own.update, own.copy()))
    held: list[Any] = [random, np.random, torch.default_generator, function]
    held += torch.cuda.default_generators if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
    for one in islice(held, _MAX_OBJECTS):  # it grows by what each object holds
        kind = type(one)
        if one is random or kind is random.Random:
            steps.append(partial(one.setstate, one.getstate()))
        elif one is np.random or kind in (torch.Generator, np.random.RandomState):
            steps.append(partial(one.set_state, one.get_state()))
        elif kind is np.random.Generator:
            steps.append(partial(setattr, one.bit_generator, "state", one.bit_generator.state))
        elif kind is FunctionType:
            held += [one.__closure__, *map(one.__globals__.get, one.__code__.co_names)]
        elif not issubclass(kind, ModuleType | type):
            held += gc.get_referents(one)[:_MAX_IN_ONE]
    return lambda: [step() for step in steps]
