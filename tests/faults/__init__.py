"""Each test runs a quick seeded share of its faults. `make torture` runs them all."""

import os

IN_FULL = bool(os.environ.get("GATHERLESS_TORTURE"))
