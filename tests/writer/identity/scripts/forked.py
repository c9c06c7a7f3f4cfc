"""FOLDER: forked children do all that they can to the Writer that they inherit."""

import os
import sys

from torch.utils.data import DataLoader

from tests.writer.identity.scripts.common import FOLDER, open_writer, report
from writer import InputError


def meddle(_):
    try:
        writer.log([5], value=[100.0])
    except InputError as error:
        writer.close()
        writer.__exit__(ValueError, ValueError("in the worker"), None)
        return str(error)
    return "logged"


with open_writer() as writer:
    writer.log([0, 1, 2], value=[1.0] * 3)  # still in the buffer at each fork
    loader = DataLoader(range(2), num_workers=2, multiprocessing_context="fork", collate_fn=meddle)
    messages = list(loader)
    if os.fork() == 0:
        sys.exit()  # unlike a worker, this leaves the block and runs the exit handlers
    os.wait()
    files = [file.name for file in FOLDER.glob("evals/eval/0/*/*")]
    writer.log([3, 4, 5], value=[3.0] * 3)
report("forked", {"messages": messages, "files": files})
