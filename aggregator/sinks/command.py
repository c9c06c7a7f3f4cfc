"""Runs a command for each result. The result is only ever its input, never part of its text."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Sequence

from aggregator.sinks.base import Delivery, Sink


class Command(Sink):
    """Passes each result to a shell command, as JSON on its standard input."""

    name, metavar = "command", "CMD"
    help = "Run this shell command for each result, with its JSON on standard input."
    needs_library = False
    numbers_only = False

    def send(self, deliveries: Sequence[Delivery]) -> None:
        (delivery,) = deliveries
        line = json.dumps(delivery.result.to_dict()) + "\n"
        if status := subprocess.run(self.target, shell=True, input=line.encode()).returncode:
            raise ChildProcessError(f"it exited with status {status}")
