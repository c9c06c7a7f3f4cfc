"""The aggregator as a Python library."""

import sys

import pytest

from tests.support.jobs import evaluate, write_ranks
from tests.support.processes import run


@pytest.mark.slow
@pytest.mark.fresh
def test_the_aggregator_imports_no_heavy_library(root):
    evaluate(root / "warm", {"x": [1.0]})
    write_ranks(root, [[([0, 1], {"logits": [[0.0, 1, 2]] * 2, "target": [0, 1]})]] * 2, size=2)
    script = "import sys, aggregator; aggregator.aggregate(sys.argv[1]); print(*sys.modules)"
    modules = set(run([sys.executable, "-c", script, root]).stdout.split())
    assert "pyarrow" in modules
    assert not modules & {"torch", "pandas", "sklearn", "scipy"}
