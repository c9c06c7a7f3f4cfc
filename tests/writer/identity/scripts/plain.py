"""FOLDER [VALUE]: one evaluation, with whatever the environment says of the launcher."""

import sys

from tests.writer.identity.scripts.common import evaluate

print(evaluate(value=sys.argv[2] if sys.argv[2:] else 1))
