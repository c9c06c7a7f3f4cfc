"""The settings under which a test runs Ray."""

import tempfile
from contextlib import contextmanager

from tests.support.processes import REPOSITORY


@contextmanager
def ray_environment(folder):
    """Modules in `folder` can be imported by Ray's workers."""
    # Without this file Ray asks the clouds' metadata services where it runs, even with usage
    # statistics off. The first setting keeps it on loopback.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with tempfile.TemporaryDirectory() as short_path:  # a socket's path has a limit
        yield {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": short_path,
            "RAY_ADDRESS": "",
            "HOME": str(folder),
            "PYTHONPATH": ":".join([str(folder), str(REPOSITORY)]),
        }
