"""Jobs whose ranks retry, skip, die, restart and reuse ids, in a seeded random order.

The Writers and their files are real. The ranks take turns in this process, each with its own
memory of opens, token and count of barriers. Each evaluation of each run logs its own value.
"""

import os
from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from unittest import mock

from writer import SetupError, Writer
from writer.launch import opens

SIZE = 6
FAULTS = ["skip", "skip", "skip", "retry", "retry", "retry", "fail", "die"]


@dataclass
class Process:
    run: int
    rank: int
    token: str
    barriers: int = 0
    sends: int = 0
    memory: dict = field(default_factory=dict)
    last: "Opened | None" = None


@dataclass
class Opened:
    """What really happened at one open."""

    process: Process
    value: float
    barriers: int
    before: "Opened | None"
    writer: Writer | None = None
    committed: bool = False


class Scenario:
    def __init__(self, root, chance):
        self.root, self.chance = root, chance
        self.world_size = chance.choice([2, 3])
        self.meta = chance.choice(["none", "host", "model"])
        self.id_is_given = chance.random() < 0.3
        self.is_faulty = chance.random() < 0.8
        self.opened, self.refused = defaultdict(list), []

    def play(self):
        token = "token0"
        for run in range(self.chance.choice([1, 2, 3] if self.id_is_given else [1, 1, 2])):
            # A second program in one Slurm step has the first one's token.
            if self.id_is_given or not self.is_faulty or self.chance.random() < 0.5:
                token = f"token{run}"
            self._run([Process(run, rank, token) for rank in range(self.world_size)])

    def _run(self, processes):
        queues = {process.rank: [] for process in processes}
        for number in range(self.chance.randint(1, 2 if self.id_is_given else 4)):
            actions = [self._choose() for _ in processes]
            agree = self.chance.random() < 0.2 and not self.id_is_given
            for process, action in zip(processes, actions, strict=True):
                if agree:  # rank 1 fails, and then they all meet and do it again
                    queues[process.rank].append((number, "fail" if process.rank == 1 else "commit"))
                else:
                    steps = ["fail", "commit"] if action == "retry" else [action]
                    queues[process.rank] += [(number, step) for step in steps]
            if agree or self.chance.random() < 0.5:
                if not self._take_turns(processes, queues):
                    return
                for process in processes:
                    process.barriers += 1
                    process.sends += self.chance.randrange(3)
                    queues[process.rank] += [(number, "commit")] * agree
        self._take_turns(processes, queues)

    def _choose(self):
        is_fault = self.is_faulty and self.chance.random() < 0.3
        return self.chance.choice(FAULTS) if is_fault else "commit"

    def _take_turns(self, processes, queues):
        """Returns whether every rank is still alive."""
        alive = True
        while waiting := [process for process in processes if queues[process.rank]]:
            process = self.chance.choice(waiting)
            number, action = queues[process.rank].pop(0)
            if action == "die" or (action != "skip" and not self._open(process, number, action)):
                queues[process.rank].clear()
                alive = False
        return alive

    def _open(self, process, number, action):
        value = float(1000 ** (process.run) * 5**number)
        meta = {"none": None, "host": {"host": process.rank}, "model": {"model": value}}[self.meta]
        name = f"{number}" if self.is_faulty else f"{process.run}.{number}"
        opened = process.last = Opened(process, value, process.barriers, process.last)
        attempt = f"job{name}" if self.id_is_given else None
        with self._as(process), suppress(MemoryError):
            try:
                writer = Writer(self.root, size=SIZE, meta=meta, attempt=attempt)
            except SetupError:
                self.refused.append((attempt, opened))
                return False
            opened.writer = writer
            self.opened[writer.attempt].append(opened)
            with writer:
                ids = range(process.rank, SIZE, self.world_size)
                writer.log(ids, x=[value] * len(ids))
                if action == "fail":
                    raise MemoryError
            opened.committed = True
        return True

    def _as(self, process):
        patches = mock.patch.multiple(
            opens,
            _opens=process.memory,
            _process=f"{process.run}0{process.rank}",
            job_token=lambda: process.token,
            launch_ids=lambda: {"token": process.token},
            count_operations=lambda: {"0": process.barriers + process.sends},
            count_collectives=lambda _: {"0": (process.barriers,) * 2},
        )
        stack = ExitStack()
        stack.enter_context(patches)
        ranks = {"RANK": str(process.rank), "WORLD_SIZE": str(self.world_size)}
        stack.enter_context(mock.patch.dict(os.environ, ranks))
        return stack

    def must_fail(self, attempt):
        """Tells from what really happened that a mix in this attempt must have no number."""
        ranks = self.opened[attempt]
        if self.id_is_given:
            return any(
                name == attempt
                and any(one.process.run == refused.process.run for one in ranks)
                and self._holder(ranks, refused).process.run != refused.process.run
                for name, refused in self.refused
            )
        retried = [
            one
            for one in ranks
            if one.before
            and not one.before.committed
            and (one.before.value, one.before.barriers) == (one.value, one.barriers)
        ]
        return bool(retried) and any(one.before and one.before.committed for one in ranks)

    def could_show(self, attempt):
        """Tells from what really happened that a mix in this attempt left evidence."""
        ranks = self.opened[attempt]
        if self.meta == "model":
            return True
        if self.id_is_given:
            return len({one.process.run for one in ranks}) > 1
        return len({one.barriers for one in ranks}) > 1

    @staticmethod
    def _holder(ranks, refused):
        return next(one for one in ranks if one.process.rank == refused.process.rank)
