"""A `Callback` that both of Lightning's packages accept: each refuses the other's."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Callback"]


def _installed_callbacks() -> tuple[type, ...]:
    found, errors = [], []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        try:
            found.append(import_module(package).Callback)
        except ImportError as error:
            errors.append(str(error))
    if not found:
        raise ImportError(
            f"writer.lightning needs Lightning ({'; '.join(errors)}). Run `pip install lightning`."
        )
    return tuple(found)


if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = type("Callback", _installed_callbacks(), {"__module__": __name__})
