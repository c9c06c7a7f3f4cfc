"""Vega-Lite as one script. Bundling it takes seconds, so it is kept in the user's cache folder."""

from __future__ import annotations

import os
import re
import threading
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from importlib.metadata import version
from operator import methodcaller

from aggregator.process_pool import ProcessPool
from writer.errors import InputError
from writer.format.records import crc32
from writer.storage.folder import Folder

_one_at_a_time = threading.Lock()


def chart_library() -> str:
    """Returns the script, with nothing in it that could end a script element."""
    with _one_at_a_time:
        return _escaped()


@cache
def _escaped() -> str:
    return re.sub(r"<(?=/script|!--)", lambda _: r"\x3c", _kept_or_bundled().decode(), flags=re.I)


def _kept_or_bundled() -> bytes:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if not os.path.isabs(home):  # the user has no home
        return _bundle()
    folder, name = Folder.at(home) / "gatherless", f"vega-{version('vl-convert-python')}"
    with suppress(OSError), open(folder.path_of(name), "rb") as file:
        checksum, _, script = file.read().partition(b"\n")
        if checksum == crc32(script).encode():
            return script
    script = _bundle()
    with suppress(OSError), folder.replace(name) as stream:
        stream.write(crc32(script).encode() + b"\n" + script)
    return script


def _bundle() -> bytes:
    """Bundles in a process of its own, since vl-convert stops every thread while it works."""
    pool = ProcessPool(partial(import_module, "vl_convert"))
    try:
        return str(pool.run(methodcaller("javascript_bundle"))).encode()
    except Exception:
        raise InputError("Could not bundle Vega-Lite. Install vl-convert-python again.") from None
    finally:
        pool.close()
