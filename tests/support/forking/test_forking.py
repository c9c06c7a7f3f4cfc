"""A forked program must see and do what it would in a new interpreter."""

import json
import signal
import sys

import pytest

from tests.support.forking.plugin import CAN_FORK
from tests.support.processes import run, started

pytestmark = pytest.mark.slow

PROGRAM = """
import atexit, json, os, sys, threading, time
large = {"numpy", "pandas", "torch", "writer", "aggregator", "tests"}
seen = {"at first": sorted(large & set(sys.modules))}
import pandas
seen["with pandas"] = sorted(large & set(sys.modules))
seen.update(argv=sys.argv, path=sys.path, name=__name__, folder=os.getcwd(), x=os.environ["X"])
seen.update(leads=os.getpgrp() == os.getpid(), encoding=sys.stdout.encoding)
atexit.register(lambda: print(json.dumps(seen)))
threading.Thread(target=lambda: (time.sleep(0.1), seen.update(joined=True))).start()
print(os.getppid(), file=sys.stderr)
sys.exit(7)
"""


@pytest.mark.parametrize("how", [["job.py"], ["-u", "-m", "job"], ["-c", PROGRAM]], ids=len)
def test_it_agrees_with_a_new_interpreter(tmp_path, how, pytestconfig):
    (tmp_path / "job.py").write_text(PROGRAM)
    options = {"cwd": tmp_path, "env": {"X": "é", "PYTHONPATH": str(tmp_path)}, "check": False}
    forked = run([sys.executable, *how, "a b"], **options)
    new = run(["env", sys.executable, *how, "a b"], **options)
    assert (forked.returncode, json.loads(forked.stdout)) == (7, json.loads(new.stdout))
    assert (forked.stderr != new.stderr) == (CAN_FORK and not pytestconfig.getoption("--fresh"))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_signal_is_the_exit_status(number):
    with started([sys.executable, "-u", "-c", "import time; print(); time.sleep(60)"]) as process:
        process.stdout.readline()
        assert process.poll() is None
        process.send_signal(number)
        assert process.wait(60) == -number


def test_a_setting_that_a_library_reads_on_import_takes_effect():
    code = "from huggingface_hub import constants; print(constants.HF_HUB_ETAG_TIMEOUT)"
    assert run([sys.executable, "-c", code], env={"HF_HUB_ETAG_TIMEOUT": "77"}).stdout == "77\n"


def test_programs_draw_their_own_random_numbers():
    code = "import numpy, torch; print(numpy.random.rand(), torch.initial_seed())"
    first, second = (run([sys.executable, "-c", code]).stdout.split() for _ in "12")
    assert len({*first, *second}) == 4
