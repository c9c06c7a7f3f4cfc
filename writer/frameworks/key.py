"""What Lightning and Transformers add to `resume=`: weights, adapters and generation settings."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from writer.errors import InputError
from writer.format import paths
from writer.format.messages import describe_value, some_of
from writer.format.resumable.terms import read_terms
from writer.format.weights import digest_of_weights
from writer.frameworks.broadcast import Replicas
from writer.identity.weights import Fingerprint, is_whole
from writer.loader.chosen import cannot_resume
from writer.storage.folder import Folder

_OTHER = {
    "weights": "other weights",
    "checkpoint": "another checkpoint",
    "adapters": "other active adapters",
    "generation": "other generation settings",
}


def key_of_model(replicas: Replicas, checkpoint: Any, generation: Any) -> dict[str, Any]:
    """Names rank 0's model by its weights or, if it has only part of them, by `checkpoint`.

    Raises `InputError` on every rank if replicas differ. A Writer would refuse only the ranks that
    open later, and those may be the ones with the right weights.
    """
    has_all = is_whole(replicas.module)
    digests = Fingerprint(replicas.module).read() if has_all or replicas.has_same_parameters else {}
    if replicas.has_same_parameters and (names := replicas.differing(digests)):
        raise cannot_resume(
            f"the ranks' weights differ in {some_of(names)}",
            "Load the same checkpoint on every rank. If the model is sharded by hand, pass "
            "model=False.",
        )
    key = (
        {"weights": digest_of_weights(digests.values())}
        if has_all
        else {"checkpoint": str(checkpoint) if checkpoint else None}
    )
    settings = {"adapters": [*_adapters_in(replicas.module)], "generation": generation}
    return dict(replicas.broadcast(key | {k: _digest(v) for k, v in settings.items() if v}))


def generation_of(model: Any, passed: Mapping[str, Any]) -> list[dict[str, Any]]:
    """What each Transformers model inside `model` would generate with, if `passed` these.

    Defaults are left out, since generating writes them into the model's own configuration.
    """
    found: list[dict[str, Any]] = []
    for module in model.modules():
        if hasattr(config := vars(module).get("generation_config"), "to_diff_dict"):
            given = {name: value for name, value in passed.items() if value is not None}
            defaults: Any = getattr(config, "_get_default_generation_params", dict)()
            settings = {
                name: plain
                for name, value in (config.to_diff_dict() | given).items()
                if not name.startswith(("_", "transformers_version"))
                and (plain := _plain(value)) != _plain(defaults.get(name))
            }
            found += [settings] * (settings not in found)  # wrappers share it
    return found


def explain_reuse(step: Folder, wanted: Mapping[str, Any]) -> InputError | None:
    """Tells what differs, if the value of `reuse=` was used at this step only for other models."""
    differences: list[list[str]] = []
    for name in filter(paths.is_resumable, step.list().folders):
        terms = read_terms(step / name, (step / name).list().files)[0]
        key = terms.key if terms and isinstance(terms.key, dict) else {}
        if key.get("resume") == wanted["resume"]:
            differences.append([_OTHER[k] for k in _OTHER if key.get(k) != wanted.get(k)])
    if not (differences and all(differences)):
        return None
    fewest = min(differences, key=len)
    return InputError(
        f"{describe_value('reuse', wanted)} cannot serve here, because it was made with "
        f"{' and '.join(fewest)}. Go back to those, or leave reuse= out."
    )


def _adapters_in(model: Any) -> Iterator[Any]:
    """The state of PEFT's parts, which both its own API and that of Transformers act on."""
    for module in model.modules():
        state = vars(module)
        if isinstance(getattr(type(module), "disable_adapters", None), property):  # a layer
            active = module.active_adapter, state.get("scaling")
            yield None if module.disable_adapters else active
        elif "active_adapter" in state:  # the whole model, which alone knows of a learned prompt
            is_on = getattr(module, "has_active_enabled_adapter", True)
            yield state["active_adapter"] if is_on else None


def _plain(value: Any) -> Any:
    """A value whose `repr` is the same in every process. Functions and objects give their names."""
    if isinstance(value, str | int | float | None):
        return int(value) if isinstance(value, float) and value.is_integer() else value
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if hasattr(value, "to_diff_dict"):
        return _plain({**value.to_diff_dict(), "transformers_version": None})
    if isinstance(value, Mapping):
        return sorted((str(key), _plain(one)) for key, one in value.items())
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    return getattr(value, "__qualname__", type(value).__qualname__)


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(_plain(value)).encode()).hexdigest()[:16]
