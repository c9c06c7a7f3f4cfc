"""Jobs that are rerun and restarted, whose ranks retry, skip and die, in a seeded random order.

Some forget `step=`, reuse an `attempt=` or share a token, and `clean` runs at random moments. Each
evaluation of each run is of its own model, and logs its own value.
"""

from contextlib import suppress
from dataclasses import dataclass

import torch

from aggregator.api import run_once
from aggregator.directory.discovery import find_attempts
from aggregator.results.clean import plan_cleaning
from aggregator.results.removal import Removal, carry_out
from aggregator.results.status import read_all_statuses
from aggregator.settings import Settings
from tests.support.launches import Launch
from writer import SetupError, Writer
from writer.storage.folder import Folder

SIZE = 6
FAULTS = ["skip", "skip", "skip", "retry", "retry", "retry", "fail", "die"]


@dataclass
class Opened:
    """What really happened at one open."""

    run: int
    token: str
    rank: int
    value: float
    writer: Writer | None = None
    committed: bool = False
    saw_a_refusal: bool = False  # a process of its launch was refused at its attempt


class Scenario:
    def __init__(self, root, chance):
        self.root, self.chance = root, chance
        self.world_size = chance.choice([2, 3])
        self.gives_model = chance.random() < 0.5
        self.ids = chance.choice(["counted"] * 4 + ["attempt", "attempt and rank"])
        self.is_faulty = chance.random() < 0.8
        self.forgets_step = chance.random() < 0.5 and (self.is_faulty or self.gives_model)
        self.opened, self.cleans, self.removed = {}, 0, 0
        self._latest = {}

    def play(self):
        token = "token0"
        for run in range(self.chance.choice([1, 2, 2, 3])):
            # A second program in one Slurm step has the first one's token.
            if not self.is_faulty or self.chance.random() < 0.7:
                token = f"token{run}"
            first = self.chance.choice([0, 0, 1, 2]) if run else 0  # a rerun, or a restart
            numbers = range(first, first + self.chance.randint(1, 3))
            self._run(run, Launch(self.world_size, token), numbers)
            self._maybe_clean(0.5, stale_after=0)

    def _run(self, run, launch, numbers):
        queues = {rank: [] for rank in range(self.world_size)}
        for number in numbers:
            for queue in queues.values():
                is_fault = self.is_faulty and self.chance.random() < 0.3
                action = self.chance.choice(FAULTS) if is_fault else "commit"
                steps = ["fail", "commit"] if action == "retry" else [action]
                queue += [(number, step) for step in steps]
        while waiting := [rank for rank, queue in queues.items() if queue]:
            number, action = queues[rank := self.chance.choice(waiting)].pop(0)
            lives = action == "skip" or self._open(run, launch, rank, number, action)
            if not lives:
                queues[rank].clear()
            # With no patience, `clean` takes ranks that are only late for dead.
            self._maybe_clean(0.08, stale_after=self.chance.choice([0, 900][not self.is_faulty :]))

    def _open(self, run, launch, rank, number, action):
        """Returns whether the process lives on."""
        value, step = float(1000**run * 5**number), 0 if self.forgets_step else number
        options = {"size": SIZE, "step": step, "meta": {"rank": rank}}
        if self.gives_model:
            options["model"] = model = torch.nn.Module()
            model.register_buffer("value", torch.tensor(value, dtype=torch.float64))
        if self.ids != "counted":
            options["attempt"] = f"job{number}" if self.is_faulty else f"job{run}.{number}"
        token = options["attempt"] if self.ids == "attempt and rank" else launch.token
        if self.ids == "attempt and rank":
            options.update(rank=rank, world_size=self.world_size)
        opened = Opened(run, token, rank, value)
        try:
            with launch.as_rank(rank):
                opened.writer = writer = Writer(self.root, **options)
        except SetupError:
            before = self._latest.get((run, rank, step), f"{token}-{self.world_size}-1")
            for one in self.opened.get((step, options.get("attempt", before)), []):
                one.saw_a_refusal |= one.token == token
            return False
        self.opened.setdefault((step, writer.attempt), []).append(opened)
        if not self.gives_model:
            self._latest[run, rank, step] = writer.attempt
        with suppress(MemoryError), writer:
            ids = range(rank, SIZE, self.world_size)
            writer.log(ids, x=[value] * len(ids))
            if action != "commit":
                raise MemoryError
        opened.committed = action == "commit"
        return action != "die"

    def _maybe_clean(self, odds, stale_after):
        if self.chance.random() >= odds:
            return
        top = Folder.at(self.root)
        if self.chance.random() < 0.5:
            run_once(top, Settings(predictions=False))
        before = self._finished()
        plan = plan_cleaning(read_all_statuses(top, stale_after, everything=True))
        carry_out(removals := [one for one in plan if isinstance(one, Removal)])
        assert self._finished() == before, "clean changed what had finished"
        for removal in removals:
            self.opened.pop((int(removal.folder.parent.name), removal.folder.name), None)
        self.cleans, self.removed = self.cleans + 1, self.removed + len(removals)

    def _finished(self):
        """The files and the standing of each attempt to which every rank has really committed."""
        return {
            one.key: (one.files, one.superseded)
            for one in find_attempts(Folder.at(self.root))
            if sum(rank.committed for rank in self.opened.get(one.key, [])) == self.world_size
        }
