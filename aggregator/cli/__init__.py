"""The `aggregator` command. It parses arguments, calls the steps and shows what they return."""

from __future__ import annotations

import io
import os
import sys

from aggregator.cli.display import tell
from aggregator.cli.exit_status import BAD_USAGE, FAILED
from aggregator.cli.run import app
from writer.errors import GatherlessError, InputError


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a class name in an ASCII locale
    try:
        app()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or exiting would flush
        sys.exit(FAILED)
    except (GatherlessError, OSError) as error:
        tell(f"error: {error}")
        sys.exit(BAD_USAGE if isinstance(error, InputError) else FAILED)
