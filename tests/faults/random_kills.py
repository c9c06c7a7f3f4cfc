"""FOLDER KILLS: SIGKILLs ranks and two daemons at random moments, and restarts what it killed."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

from aggregator.daemon.watch import Watcher
from aggregator.settings import Settings
from tests.faults.forks import exact, finish, fork, write_rank
from tests.support.processes import eventually
from writer.format.storage import Folder


def daemon(root, log):
    for result in Watcher(Folder.at(root), Settings()).follow():
        with log.open("a") as file:
            file.write(json.dumps([result.attempt, result.state, result.metrics]) + "\n")


def reported(log):
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]]


def main(folder, wanted):
    chance, root, logs = random.Random(0), folder / "evals", [folder / "0.log", folder / "1.log"]
    for log in logs:
        log.touch()
    daemons = [fork(daemon, root, log) for log in logs]
    kills, value, finals = {"rank": 0, "daemon": 0}, 0, []
    try:
        while sum(kills.values()) < wanted:
            value, world_size = value + 100, chance.choice([2, 3, 4])
            job = [
                fork(
                    write_rank, root, value, rank, world_size, len(finals), lambda: time.sleep(0.01)
                )
                for rank in range(world_size)
            ]
            time.sleep(chance.uniform(0, 0.08))
            if chance.random() < 0.6:
                os.kill(chance.choice(job), signal.SIGKILL)
            statuses = list(map(finish, job))
            assert set(statuses) <= {0, -signal.SIGKILL}, statuses
            if any(statuses):
                kills["rank"] += 1
                continue
            finals.append(str(value))
            time.sleep(chance.uniform(0, 0.04))  # they are at work on it now
            victim = chance.randrange(2)
            os.kill(daemons[victim], signal.SIGKILL)
            assert finish(daemons[victim]) == -signal.SIGKILL
            daemons[victim] = fork(daemon, root, logs[victim])
            kills["daemon"] += 1
        for log in logs:
            eventually(lambda log=log: set(finals) <= {line[0] for line in reported(log)})
    finally:
        for pid in daemons:
            os.kill(pid, signal.SIGKILL)
    for attempt, state, metrics in [line for log in logs for line in reported(log)]:
        assert (state in ("complete", "superseded"), metrics) == (True, exact(attempt)), attempt
    for file in root.rglob("metrics.json"):
        assert json.loads(file.read_text())["metrics"] == exact(file.parent.name), file
    print(json.dumps(kills))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
