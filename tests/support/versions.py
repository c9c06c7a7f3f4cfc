"""Lets the tests run on the oldest supported libraries, as `make test-oldest` does."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def is_before(library, release):
    return Version(version(library)).release < Version(release).release


def needs(library, release, feature):
    """Skips a test of a feature that `library` gained in `release`."""
    reason = f"{library} has no {feature} before {release}"
    return pytest.mark.skipif(is_before(library, release), reason=reason)
