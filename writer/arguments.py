"""Checks `Writer`'s arguments where they enter."""

from __future__ import annotations

import json
import numbers
import operator
from collections.abc import Container, Iterable, Sequence
from typing import Any

from writer.errors import InputError
from writer.format import paths
from writer.format.columns import DRAW
from writer.format.resumable.records import Terms
from writer.format.weights import digest_of_weights
from writer.identity.weights import Fingerprint

# A worker writes `resume=` and `meta=` again at each commit, and a rank `meta=` once.
MAX_RESUMABLE_JSON_BYTES, MAX_META_BYTES = 1 << 20, 48 << 20


def integer(name: str, value: Any, minimum: int = -(2**63)) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InputError(f"{name}= must be an integer, but is {value!r}.") from None
    if not minimum <= number < 2**63:
        raise InputError(f"{name}= must be at least {minimum} and fit 64 bits, but is {number}.")
    return number


def optional_integer(name: str, value: Any, minimum: int) -> int | None:
    return None if value is None else integer(name, value, minimum)


def folder_name(name: str, value: Any) -> str:
    if isinstance(value, str) and value and value.isprintable():
        encoded = paths.to_folder_name(value)
        if len(encoded.encode()) <= 255:
            return encoded
    raise InputError(f"{name}= must be a printable string of 1 to 255 bytes, but is {value!r}.")


def json_copy(meta: Any) -> Any:
    try:
        return json.loads(json.dumps(meta, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"meta= must be JSON: {error}. Convert it with str() or float()."
        ) from None


def writing_ranks(ranks: Any, world_size: int) -> Sequence[int]:
    if ranks is None:
        return range(world_size)
    listed = ranks if isinstance(ranks, Iterable) else []
    writers = sorted({integer("ranks", rank, 0) for rank in listed})
    if not writers or writers[-1] >= world_size:
        raise InputError(f"ranks= must list ranks from 0 to {world_size - 1}, but is {ranks!r}.")
    return writers


def sidecar_flags(aggregate: Any) -> list[str] | None:
    if isinstance(aggregate, bool):
        return [] if aggregate else None
    if isinstance(aggregate, list | tuple):
        return [str(flag) for flag in aggregate]
    raise InputError(
        f"aggregate= is True, or a list of flags for `aggregator watch`, but is {aggregate!r}."
    )


def require_draw_column(draws: int | None, columns: Container[str]) -> None:
    if draws is not None and draws > 1 and DRAW not in columns:
        raise InputError(
            f"With draws={draws}, each row needs its number from 0 to {draws - 1} in a column "
            "`draw`: writer.log(index, draw=[n] * len(index), ...)."
        )


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise InputError(f"{name}= must be a number of seconds, 0 or more, but is {value!r}.")
    return float(value)


def resume_terms(
    resume: Any, size: int | None, draws: int | None, model: Any, **unwanted: Any
) -> Terms:
    """Checks `resume=`, and the arguments that it needs or that cannot go with it."""
    if isinstance(resume, bool):
        raise InputError(
            f"resume={resume} does not say what is being evaluated, so two models' samples could "
            "be mixed. Name the checkpoint and settings, as in resume='ckpt-4000', or pass None."
        )
    if size is None:
        raise InputError(
            "resume= needs size=, since a resumable evaluation is complete when it has that many "
            "samples. Pass size=len(dataset)."
        )
    for name in (name for name, value in unwanted.items() if value is not None):
        raise InputError(
            f"{name}= cannot go with resume=, under which any process may add samples."
        )
    key = resume_key("resume", resume)
    weights = None if model is None else digest_of_weights(Fingerprint(model).read().values())
    return Terms(key=key, size=size, draws=draws, weights=weights)


def resume_key(name: str, value: Any) -> Any:
    """Returns `resume=` or `reuse=` in its canonical form."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"{name}= must be JSON: {error}. Convert it with str() or float()."
        ) from None
    key = json.loads(text, parse_float=_whole_as_int)
    if key in ([], {}) or (isinstance(key, str) and not key.strip()):
        raise InputError(
            f"{name}={value!r} is empty, as when a variable is not set. Name the checkpoint and "
            f"settings, as in {name}='ckpt-4000', or pass None."
        )
    require_small(name, key, MAX_RESUMABLE_JSON_BYTES)
    return key


def require_small(name: str, value: Any, most_bytes: int) -> None:
    if (size := len(json.dumps(value))) > most_bytes:
        raise InputError(
            f"{name}= takes {size:,} bytes as JSON, and the limit here is {most_bytes:,}. Save it "
            "in a file, and give that file's path."
        )


def recheck_columns(recheck: Any) -> bool | list[str]:
    if isinstance(recheck, bool):
        return recheck
    names = [recheck] if isinstance(recheck, str) else recheck
    if not (isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names)):
        raise InputError(f"recheck= is True, False or a list of columns, but is {recheck!r}.")
    return list(names)


def check_resume(resume: Any, commit_seconds: Any, **unwanted: Any) -> None:
    """Checks the arguments of a Writer that opens later, and whose size is not yet known."""
    if resume is not None:
        resume_terms(resume, 0, None, None, **unwanted)
        seconds("commit_seconds", commit_seconds)


def _whole_as_int(text: str) -> float:
    """Reads a JSON number, so that 1.0 and 1 are one key."""
    return int(number) if (number := float(text)).is_integer() and abs(number) < 2**53 else number
