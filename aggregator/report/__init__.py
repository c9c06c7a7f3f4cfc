"""The report and the live page, which share one view. They need the `report` extra."""

from __future__ import annotations

from importlib.util import find_spec

from writer.errors import InputError
from writer.extras import install_command


def require_extra() -> None:
    if not all(map(find_spec, ("vl_convert", "PIL", "starlette", "uvicorn", "prometheus_client"))):
        raise InputError(f"Pages need more packages. Run `{install_command('report')}`.")
