"""FOLDER RIGHT...: an epoch for each number of right answers, with the job's own aggregator."""

import sys

from tests.writer.identity.scripts.common import FOLDER
from writer import Writer

flags = ["--json", "--keep-last", "2"]
for step, right in enumerate(map(int, sys.argv[2:])):
    with Writer(FOLDER / "evals", size=100, step=step, aggregate=flags) as writer:
        ids = range(writer.rank, 100, writer.world_size)
        writer.log(ids, pred=[int(one < right) for one in ids], target=[1] * len(ids))
    result = writer.result(120)
    if writer.rank == 0:
        assert len(result.to_pandas()) == 100
