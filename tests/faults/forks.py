"""Real processes that start in a millisecond: forks of a parent that has no threads."""

import os
import traceback

import pandas  # noqa: F401 (imported once, for every child)
import pyarrow.compute  # noqa: F401

from writer import Writer

SIZE = 12


def fork(function, *arguments):
    if pid := os.fork():
        return pid
    try:
        function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def finish(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def must(function, *arguments):
    assert finish(fork(function, *arguments)) == 0, (function.__name__, arguments)


def write_rank(root, value, rank, world_size=2, step=0, pause=lambda: None):
    """Attempt `value` has the mean `value + 5.5`, and no mix or part of attempts has."""
    options = {"rank": rank, "world_size": world_size, "attempt": str(value), "step": step}
    with Writer(root, size=SIZE, buffer_bytes=1, **options) as writer:
        ids = range(rank, SIZE, world_size)
        for batch in (ids[:2], ids[2:]):
            writer.log(batch, x=[value + one for one in batch])
            pause()


def exact(attempt):
    return {"mean:x": int(attempt) + 5.5}


def write_share(root, value, step=0, after_batch=lambda: None, **options):
    """Does what is left of the resumable form of attempt `value`, with a commit for each batch."""
    with Writer(root, size=SIZE, resume=value, step=step, buffer_bytes=1) as writer:
        for ids in writer.remaining(range(SIZE), batch_size=3, **options):
            writer.log(ids, x=[value + one for one in ids])
            after_batch()
