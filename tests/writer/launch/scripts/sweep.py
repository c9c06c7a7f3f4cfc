"""FOLDER VALUE: a job that evaluates at each step that it reads from its input."""

import sys

from tests.writer.launch.scripts.common import evaluate

for line in sys.stdin:
    print(evaluate(value=sys.argv[2], step=int(line)), flush=True)
