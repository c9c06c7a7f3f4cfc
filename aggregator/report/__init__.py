"""The report and the live page, which share one view. They need the `report` extra."""

from __future__ import annotations

from importlib.util import find_spec

from writer.errors import InputError


def require_extra() -> None:
    if not all(map(find_spec, ("vl_convert", "PIL", "starlette", "uvicorn", "prometheus_client"))):
        raise InputError("Pages need more packages. Run `pip install 'gatherless[report]'`.")
