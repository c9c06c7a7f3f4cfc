"""ROOT NOTES NAME [STOP]: logs squares. At its third new batch, STOP is `die`, `hold` or `finish`.

Under torchrun, NAME is `elastic`: rank 1 dies, and after the restart all hold until a node joins.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

from writer import Writer
from writer.format.resumable.ledger import Ledger
from writer.format.resumable.workers import WorkerWatch
from writer.storage.folder import Folder

SIZE, BATCH_SIZE = 100, 4


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


def wait_until_durable(root, writer, ids):
    ledger = Ledger(Folder.at(root) / "eval" / "0" / writer.attempt)
    until(lambda: ledger.refresh() or ledger.done >= {*ids})


def wait_until_in_hand_is_recorded(writer, ids):
    """A kill then finds that batch in the heartbeat, so that the count of redone is fixed."""
    worker = writer._member
    watch, nonce = WorkerWatch(worker.attempt), worker.nonce

    def counts():
        beat = watch.look([nonce])[nonce].heartbeat
        return beat and (beat.samples, beat.in_hand > 0)

    until(lambda: counts() == (len(ids), True))


def note(notes, name, value):
    (draft := notes / f"{name}.tmp").write_text(json.dumps(value))
    draft.replace(notes / f"{name}.json")


def read_notes(notes, pattern="*"):
    return {file.stem: json.loads(file.read_text()) for file in notes.glob(f"{pattern}.json")}


def work(root, notes, name, stop="finish"):
    logged = []
    options = {"resume": "key", "commit_seconds": 0.05, "metrics": "mean:value"}
    with Writer(root, size=SIZE, **options) as writer:
        for ids in writer.remaining(range(SIZE), batch_size=BATCH_SIZE):
            is_new = not writer._member.gate.is_copy(ids[0])
            if is_new and len(logged) == 2 * BATCH_SIZE and stop != "finish":
                wait_until_durable(root, writer, logged)
                wait_until_in_hand_is_recorded(writer, logged)
                note(notes, name, logged)
                if stop == "die":
                    until((notes / "die").exists)
                    os.kill(os.getpid(), signal.SIGKILL)
                until((notes / "go-on").exists)
            writer.log(ids, value=[float(one * one) for one in ids])
            logged += ids * is_new
    note(notes, name, logged)


def work_under_torchrun(root, notes):
    rank, world_size = os.environ["RANK"], os.environ["WORLD_SIZE"]
    if world_size != "2":
        work(root, notes, f"grown-{rank}")
    elif os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        work(root, notes, f"first-{rank}", "die" if rank == "1" else "hold")
    else:
        work(root, notes, f"restarted-{rank}", "hold")


if __name__ == "__main__":
    root, notes, name, *stop = sys.argv[1:]
    if name == "elastic":
        work_under_torchrun(root, Path(notes))
    else:
        work(root, Path(notes), name, *stop)
