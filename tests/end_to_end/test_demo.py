import re
import sys
from pathlib import Path

import pytest

from tests.support.processes import REPOSITORY, run


@pytest.mark.slow
def test_demo(tmp_path):
    command = [sys.executable, "-m", "examples.demo"]
    output = run(command, cwd=tmp_path, env={"PYTHONPATH": str(REPOSITORY)}).stdout
    assert re.findall(r"step (\d): complete", output) == list("0123")
    rows = dict(re.findall(r"^ (\S.*?) {2,}(\d+ .*?) *$", output, re.MULTILINE))
    assert rows["Gatherless, 3 ranks"] == rows["scikit-learn, whole set"]
    assert len(set(rows.values())) == 3
    assert "Confusion matrix" in Path(output.splitlines()[-1]).read_text()
