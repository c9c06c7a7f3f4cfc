"""Runs the `aggregator` command, jobs under torchrun, and other programs."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.in_process import call_main

REPOSITORY = Path(__file__).parents[2]
PROGRAMS = Path(sys.executable).parent


@contextmanager
def started(command, env=None, **options):
    """A process that is gone, with its children, when the block ends."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **(env or {})}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    with subprocess.Popen(
        [str(part) for part in command],
        env=environment,
        text=True,
        start_new_session=True,
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()  # torchrun's workers have sessions of their own, and it ends them
            with suppress(subprocess.TimeoutExpired):
                process.wait(15)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def run(command, *, env=None, timeout=240, check=True, **options):
    with started(command, env, **options) as process:
        stdout, stderr = process.communicate(timeout=timeout)
    assert not (check and process.returncode), f"{command} failed:\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def torchrun(ranks, *arguments, **options):
    """One node, on a free loopback port. `arguments` may begin with more of torchrun's flags."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [PROGRAMS / "torchrun", *rendezvous, f"--nproc-per-node={ranks}", *arguments]
    return run(command, **options)


def cli(*arguments, **options):
    """The `aggregator` command, called in this process unless given an option other than `cwd`."""
    if options.keys() - {"cwd"}:
        return cli_process(*arguments, **options)
    done = call_main(arguments, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def cli_process(*arguments, **options):
    """The installed command, for when signals, exit, encoding or imports are the point."""
    done = run([PROGRAMS / "aggregator", *arguments], check=False, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def json_lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


@contextmanager
def watching(directory, *arguments, **options):
    """`aggregator watch --json`. `process.next()` waits for its next result."""
    command = [PROGRAMS / "aggregator", "watch", directory, "--json", *arguments]
    with started(command, **options) as process:
        greeting = process.stderr.readline()
        assert "Watching" in greeting, greeting
        process.address = greeting.split()[-1]
        process.lines = queue.Queue()
        process.next = lambda: json.loads(process.lines.get(timeout=120))
        reader = threading.Thread(target=lambda: list(map(process.lines.put, process.stdout)))
        reader.start()
        try:
            yield process
        finally:
            process.terminate()
            reader.join(15)


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return found
