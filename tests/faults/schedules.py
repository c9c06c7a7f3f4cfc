"""FOLDER FIRST STOP: runs the schedules with these seeds on real workers, beside a daemon.

A seed fixes the jobs and the order of the kills, joins and pauses, but not where each one lands.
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
from dataclasses import replace
from functools import partial
from pathlib import Path

from aggregator.settings import Settings
from aggregator.watch import silence
from aggregator.watch import watcher as watch
from tests.faults.forks import finish, fork, must
from tests.faults.late_files import see_files_late
from tests.faults.resumable_job import (
    GONE_AFTER_SECONDS,
    Job,
    prepare_for_forks,
    run_several,
    score_afresh,
)
from tests.faults.spilling import SPILLING, execution_with
from tests.support.resuming import commit
from writer import InputError
from writer.resume import commits
from writer.storage.folder import Folder

DEADLINE_SECONDS = 180
MAX_WORKERS = 64


class Schedule:
    def __init__(self, folder, seed):
        self.chance = chance = random.Random(seed)
        self.root, self.seed, self.log = folder / "evals", seed, folder / "numbers.jsonl"
        self.jobs = [
            Job(self.root, chance.randint(8, 30), chance.choice([None, None, 2, 3]), key)
            for key in range(chance.choice([1, 1, 1, 2]))
        ]
        self.has_late_files = chance.random() < 0.4
        self.reuses = self.seed % 4 == 3
        self.jobs[0] = replace(self.jobs[0], reuses=self.reuses)
        self.memory = SPILLING if seed % 2 else None
        self.counts = Counter(
            schedules=1, with_two_keys=len(self.jobs) - 1, with_late_files=int(self.has_late_files)
        )
        self.counts["with_reuse"] = int(self.reuses)
        self.checking = mmap.mmap(-1, MAX_WORKERS)  # whether each worker is inside its check
        self.batches = mmap.mmap(-1, MAX_WORKERS)  # how many each worker has logged
        self.started, self.running, self.paused = 0, [], {}  # paused: when each is to wake
        self.deadline = time.monotonic() + DEADLINE_SECONDS

    def run(self):
        if self.reuses:
            must(self.leave_work_to_reuse)
        daemon = fork(self.daemon)
        try:
            self.disturb()
            self.wait_until(lambda: not self.running and not any(self.paused.values()))
            for job in self.jobs:
                if not job.is_sealed:  # nobody else is live, so one plain run must finish it
                    self.join(job, may_wait=False)
                    self.wait_until(lambda: not self.running)
                    assert job.is_sealed, "a lone worker left samples undone"
            self.wait_until(lambda: all(job.has_predictions for job in self.jobs))
            published = [job.published() for job in self.jobs]
            files = self.shards()
            self.counts["woken_after_the_result"] = len(self.paused)
            self.paused = dict.fromkeys(self.paused, time.monotonic())
            self.wait_until(lambda: not self.running and not self.paused)
            self.counts["shards_after_the_result"] = len(self.shards() - files)
        finally:
            for pid in [daemon, *self.running, *self.paused]:
                os.kill(pid, signal.SIGKILL)
        assert finish(daemon) == -signal.SIGKILL, "the daemon stopped"
        assert [job.published() for job in self.jobs] == published
        numbers = {job.folder.name: one[0] for job, one in zip(self.jobs, published, strict=True)}
        for attempt, metrics in map(json.loads, self.log.read_text().splitlines()):
            assert metrics == numbers[attempt]["metrics"], (attempt, metrics, numbers)
        score_afresh(self.jobs, published)
        self.counts["killed_in_the_check"] = sum(self.checking[:])
        self.counts["samples"] = sum(job.size for job in self.jobs)
        self.counts["redone"] = sum(one["redone"] for one in numbers.values())
        return {**self.counts, "workers": self.started}

    def leave_work_to_reuse(self):
        job = replace(self.jobs[0], reuses=False)

        def stop_half_way(writer, ids, draw):
            commit(writer)
            if 2 * writer._member.heartbeat.samples >= job.size:
                os._exit(0)

        job.work(MAX_WORKERS, 2, after_batch=stop_half_way)

    def disturb(self):
        chance = self.chance
        for job in self.jobs:
            for _ in range(chance.randint(1, 3)):
                self.join(job)
        for _ in range(chance.randint(2, 5)):
            # By progress and not by time, so that events fall in mid-run on a busy machine too.
            goal = sum(self.batches[:]) + chance.randint(0, 4)
            self.wait_until(lambda goal=goal: sum(self.batches[:]) >= goal or not self.running)
            time.sleep(chance.uniform(0, 0.015))
            event = chance.choice(["kill", "kill", "kill all", "join", "join", "pause", "pause"])
            job, pick, pause = chance.choice(self.jobs), chance.random(), chance.uniform(0, 3)
            victims = self.running[int(pick * len(self.running)) :][:1]
            if event == "pause":
                for pid in victims:
                    # Half of them sleep on until there is a result, which they must not change.
                    wake_at = pause > 1.5 and time.monotonic() + pause * GONE_AFTER_SECONDS
                    if self.signal(pid, signal.SIGSTOP, "pauses"):
                        self.paused[pid] = wake_at
            elif event != "join":
                for pid in victims if event == "kill" else list(self.running):
                    self.signal(pid, signal.SIGKILL, "kills")
            if event == "join" or not self.running:
                self.counts["joins"] += 1
                self.join(job)

    def join(self, job, may_wait=True):
        who, self.started = self.started, self.started + 1
        self.running.append(fork(self.worker, job, who, may_wait))

    def signal(self, pid, number, counted_as):
        """Tells whether the signal came in time."""
        os.kill(pid, number)
        self.running.remove(pid)
        status = os.waitpid(pid, os.WUNTRACED)[1]
        assert not os.WIFEXITED(status) or status == 0, "a worker failed"
        self.counts[counted_as] += status != 0
        return status != 0

    def wait_until(self, condition):
        while not condition():
            assert time.monotonic() < self.deadline, "the schedule hangs"
            time.sleep(0.01)
            for pid, wake_at in list(self.paused.items()):
                if wake_at and wake_at <= time.monotonic():
                    os.kill(pid, signal.SIGCONT)
                    del self.paused[pid]
                    self.running.append(pid)
            for pid in list(self.running):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    self.running.remove(pid)
                    assert status == 0, "a worker failed"

    def shards(self):
        return set(self.root.glob("eval/0/*/shards/*.parquet"))

    def worker(self, job, who, may_wait):
        chance = random.Random(f"{self.seed} {who}")
        self.delay_files(who)

        def after_batch(writer, *_):
            self.checking[who] = not writer._member.gate.is_open
            self.batches[who] = min(255, self.batches[who] + 1)
            time.sleep(chance.uniform(0, 0.02))

        wait = may_wait and chance.random() < 0.4
        work = partial(
            job.work,
            who,
            chance.randint(1, 7),
            commit_seconds=chance.choice([0.01, 0.05, 30]),
            after_batch=after_batch,
            wait=wait,
            stall_seconds=chance.choice([0.1, 1800, 1800]),
        )
        try:
            writer = work()
        except InputError as error:
            if not (self.has_late_files and "showing its files late, so run again" in str(error)):
                raise
            time.sleep(1.5 * GONE_AFTER_SECONDS)
            writer = work()
        self.checking[who] = False
        assert job.is_sealed or not wait, "wait=True ended early"
        if result := writer.result() if wait and chance.random() < 0.5 else writer.poll():
            self.note(result)

    def daemon(self):
        self.delay_files("daemon")
        watch.SCAN_SECONDS = watch.RETRY_SECONDS = silence._WORKERS_SECONDS = 0.1
        watcher = watch.Watcher(Folder.at(self.root), Settings(), execution_with(self.memory))
        while True:
            for result in watcher.scan({str(job.folder) for job in self.jobs}):
                self.note(result)
            time.sleep(0.1)

    def delay_files(self, who):
        if self.has_late_files:
            see_files_late(f"{self.seed} {who}", 0.3, 1.5 * GONE_AFTER_SECONDS)
            commits.KEEP_MERGED_SECONDS = 2 * GONE_AFTER_SECONDS  # it must outlast the delay

    def note(self, result):
        with self.log.open("a") as file:
            file.write(json.dumps([result.attempt, result.metrics or result.error]) + "\n")


def run_schedule(folder, seed):
    (here := folder / str(seed)).mkdir()
    (here / "numbers.jsonl").touch()
    counts = Schedule(here, seed).run()
    shutil.rmtree(here)
    return counts


if __name__ == "__main__":
    top, first, stop = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    prepare_for_forks(top)
    print(json.dumps(run_several(partial(run_schedule, top), range(first, stop))))
