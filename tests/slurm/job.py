"""A task that logs which run of its job it is. `python -m tests.slurm.job FOLDER [RESUME]`.

Until FOLDER has a file called `again`, the last rank stops in mid-evaluation.
"""

import signal
import sys
from pathlib import Path

from writer import Writer

SIZE = 40


def main(folder, resume=None):
    run = float((folder / "again").exists())
    options = {"size": SIZE, "metrics": ["mean:square", "mean:run"]}

    def log(ids):
        writer.log(ids, square=[float(n * n) for n in ids], run=[run] * len(ids))

    def stop_if_first_run():
        if not run:
            (folder / "stopped").touch()
            signal.pause()

    if resume:
        with Writer(folder / "evals", resume=resume, commit_seconds=0.1, **options) as writer:
            for number, ids in enumerate(writer.remaining(range(SIZE), batch_size=4, wait=True)):
                if number == 3:
                    stop_if_first_run()
                log(ids)
    else:
        with Writer(folder / "evals", **options) as writer:
            share = list(range(writer.rank, SIZE, writer.world_size))
            log(share[:5])
            if writer.rank == writer.world_size - 1:
                stop_if_first_run()
            log(share[5:])


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
