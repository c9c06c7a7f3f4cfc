"""FOLDER: a torchrun job that logs some samples, and then waits in a collective for ever.

The functions are other ways for a job to be busy when a signal comes.
"""

import asyncio
import ctypes
import itertools
import multiprocessing
import signal
import sys
import threading
import time
from pathlib import Path

from writer import Writer
from writer.format.resumable.ledger import Ledger
from writer.storage.folder import Folder

SIZE, BATCHES = 10**6, 5


def durable_ids(root):
    (attempt,) = root.glob("eval/0/resume-*")
    (ledger := Ledger(Folder.at(attempt))).refresh()
    assert ledger.verify(record_damage=False)
    return set(ledger.done)


class Job:
    """Notes each batch in a file once `log` has returned, and says when it is ready."""

    def __init__(self, folder):
        self.folder = folder

    def open(self):
        return Writer(self.folder / "evals", size=SIZE, resume="key")

    def log(self, writer, ids):
        writer.log(ids, value=[float(one) for one in ids])
        with (self.folder / "logged").open("a") as file:
            file.write("".join(f"{one}\n" for one in ids))

    def logged(self):
        return {*map(int, (self.folder / "logged").read_text().split("\n")[:-1])}

    def run(self, then, name="ready"):
        with self.open() as writer:
            for number, ids in enumerate(writer.remaining(range(SIZE), batch_size=4)):
                if number == BATCHES:
                    (self.folder / name).touch()
                if number >= BATCHES:
                    then()
                self.log(writer, ids)


def spin():
    for _ in itertools.count():
        pass


def block_in_c():
    """Unlike a sleep, this wait is not ended by a signal."""
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_mutex_init(mutex, None)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def in_a_thread(function, *arguments):
    (thread := threading.Thread(target=function, args=arguments)).start()
    thread.join()


def busy_in_python(job):
    job.run(spin)


def logging_all_the_time(job):
    job.run(lambda: None)


def blocked_in_c(job):
    job.run(block_in_c)


def opened_in_another_thread(job):
    in_a_thread(job.run, lambda: None)


def under_asyncio(job):
    async def main():
        with job.open() as writer:
            batches = writer.remaining(range(SIZE), batch_size=4)

            async def ask():
                for ids in batches:
                    await asyncio.sleep(0.001)
                    job.log(writer, ids)
                    (job.folder / "ready").touch()

            await asyncio.gather(*(ask() for _ in range(4)))

    asyncio.run(main())


def blocked_in_a_loop_that_handles_another_signal(job):
    async def main():
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)
        job.run(block_in_c)

    asyncio.run(main())


def after_a_handler_has_come_and_gone(job):
    def borrow_the_signal():
        signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print))
        time.sleep(0.5)
        (job.folder / "ready").touch()
        block_in_c()

    job.run(borrow_the_signal, name="not yet")


def after_terminating_its_children(job):
    def start_and_terminate():
        for _ in range(5):
            (child := multiprocessing.get_context("fork").Process(target=signal.pause)).start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
        (job.folder / "ready").touch()
        block_in_c()

    job.run(start_and_terminate, name="not yet")


def with_loader_workers(job):
    from torch.utils.data import DataLoader

    with job.open() as writer:
        loader = DataLoader(range(SIZE), batch_size=4, num_workers=2)
        for number, (index, _) in enumerate(writer.remaining(loader)):
            job.log(writer, index.tolist())
            if number == BATCHES:
                (job.folder / "ready").touch()


def in_a_collective(job):
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    job.run(block_in_c if rank else dist.barrier, name=f"ready-{rank}")


if __name__ == "__main__":
    in_a_collective(Job(Path(sys.argv[1])))
