"""The records of ranks that have begun and not committed, with chosen time stamps."""

import time

from writer.format import paths
from writer.format.records import AttemptRecord, Progress, Start, replace_record
from writer.storage.folder import Folder


def open_ranks(root, rows, *, step=0, world_size=None, size=100, draws=None, written_at=None):
    """Leaves a rank for each count of `rows`, 10 s into its work. Returns the attempt's folder."""
    attempt, written_at = Folder.at(root) / "eval" / str(step) / "a", written_at or time.time()
    replace_record(attempt, paths.ATTEMPT, AttemptRecord(sequence=1))
    job = {"world_size": world_size or len(rows), "size": size, "draws": draws, "sequence": 1}
    for rank in range(len(rows)):
        start = Start(rank=rank, host="h", nonce=f"{rank:012x}", written_at=written_at, **job)
        replace_record(attempt, paths.record_file(rank, "start"), start)
    report_rows(attempt, rows, 10, written_at=written_at)
    return attempt


def report_rows(attempt, rows, seconds, *, written_at):
    for rank, count in enumerate(rows):
        progress = Progress(rows=count, elapsed_seconds=seconds, written_at=written_at)
        replace_record(attempt, paths.record_file(rank, "progress"), progress)
