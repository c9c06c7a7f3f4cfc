"""FOLDER RANK: one of two ranks, which logs its share and then waits to be told to close."""

import sys

from tests.writer.identity.scripts.common import log_share, open_writer, report, wait_for

with open_writer(rank=int(sys.argv[2]), world_size=2, attempt="a") as writer:
    log_share(writer)
    report("logged")
    wait_for("close")
