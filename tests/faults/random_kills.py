"""FOLDER ROUNDS KILLS: SIGKILLs ranks, resumable workers and two daemons at random moments.

Each round has a root of its own and at least so many kills. In turn, none, one and both of its
daemons spill.
"""

import json
import mmap
import os
import random
import shutil
import signal
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

from aggregator.settings import Settings
from aggregator.watch.watcher import Watcher
from tests.faults.forks import exact, finish, fork, write_rank, write_share
from tests.faults.resumable_job import prepare_for_forks, run_several
from tests.faults.spilling import SPILLING, execution_with, on_each_spill
from tests.support.processes import eventually
from writer.format import paths
from writer.storage.folder import Folder


class Daemon:
    def __init__(self, root, log, memory):
        self.root, self.log, self.memory = root, log, memory
        self.spills = mmap.mmap(-1, 1)  # whether it has spilled in any of its lives
        log.touch()
        self.pid = fork(self.follow)

    def follow(self):
        on_each_spill(lambda: self.spills.__setitem__(0, 1))
        watcher = Watcher(Folder.at(self.root), Settings(), execution_with(self.memory))
        for result in watcher.follow():
            with self.log.open("a") as file:
                file.write(json.dumps([result.attempt, result.state, result.metrics]) + "\n")

    def reported(self):
        return [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]

    def has_reported(self, attempts):
        return set(attempts) <= {line[0] for line in self.reported()}

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        assert finish(self.pid) == -signal.SIGKILL, "the daemon had stopped"


class Round:
    def __init__(self, folder, seed):
        self.root, self.chance = folder / "evals", random.Random(seed)
        self.daemons = [
            Daemon(self.root, folder / f"{n}.log", SPILLING if n < seed % 3 else None)
            for n in range(2)
        ]
        self.kills, self.values, self.finals = Counter(), {}, []

    def run(self, wanted):
        try:
            while self.kills.total() < wanted or not (self.kills["rank"] and self.kills["worker"]):
                value = 100 * (len(self.values) + 1)
                job = self.run_workers if len(self.values) % 3 == 0 else self.run_ranks
                if attempt := job(value):
                    self.finals.append(attempt)
                    self.kill_a_daemon()
            eventually(lambda: all(one.has_reported(self.finals) for one in self.daemons))
        finally:
            for daemon in self.daemons:
                os.kill(daemon.pid, signal.SIGKILL)
        assert [finish(one.pid) for one in self.daemons] == [-signal.SIGKILL] * 2
        for attempt, state, metrics in (line for one in self.daemons for line in one.reported()):
            assert state in ("complete", "superseded"), (attempt, state)
            assert metrics == exact(self.values[attempt]), attempt
        for file in self.root.rglob(paths.METRICS):
            expected = exact(self.values[file.parent.name])
            assert json.loads(file.read_text())["metrics"] == expected, file
        has_spilled = any(daemon.spills[0] for daemon in self.daemons)
        assert has_spilled or not all(daemon.memory for daemon in self.daemons)
        return self.kills

    def run_ranks(self, value):
        """Returns the attempt, unless a rank was killed."""
        self.values[attempt := str(value)], world_size = value, self.chance.choice([2, 3, 4])
        rest = world_size, len(self.finals), pause
        job = [fork(write_rank, self.root, value, rank, *rest) for rank in range(world_size)]
        return None if self.disturb(job, "rank") else attempt

    def run_workers(self, value):
        """Starts workers again and again, until they have sealed the attempt. Returns that."""
        self.values[attempt := paths.resumable_attempt(value)], step = value, len(self.finals)
        work = partial(write_share, self.root, value, step, pause, wait=True)
        while not (self.root / f"eval/{step}" / attempt / paths.SEAL).exists():
            self.disturb([fork(work) for _ in range(self.chance.randint(1, 3))], "worker")
        return attempt

    def disturb(self, job, kind):
        """Perhaps kills one of these processes, and waits for all. Tells whether one died."""
        time.sleep(self.chance.uniform(0, 0.08))
        if self.chance.random() < 0.6:
            os.kill(self.chance.choice(job), signal.SIGKILL)
        statuses = list(map(finish, job))
        assert set(statuses) <= {0, -signal.SIGKILL}, statuses
        self.kills[kind] += any(statuses)
        return any(statuses)

    def kill_a_daemon(self):
        victim = self.daemons[len(self.finals) % 2 - 1]
        time.sleep(self.chance.uniform(0, 0.04))  # they are at work on it now
        victim.kill()
        victim.pid = fork(victim.follow)
        self.kills["spilling daemon" if victim.memory else "daemon"] += 1


def pause():
    time.sleep(0.01)


def run_round(folder, kills, seed):
    (here := folder / str(seed)).mkdir()
    (spill := here / "temporary").mkdir()
    os.environ["TMPDIR"] = str(spill)
    counts = Round(here, seed).run(kills)
    assert not list(spill.iterdir()), "a killed daemon left its spilled rows behind"
    shutil.rmtree(here)
    return counts


if __name__ == "__main__":
    top, rounds, kills = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    prepare_for_forks(top)
    print(json.dumps(run_several(partial(run_round, top, kills), range(rounds), at_once=3)))
