"""One Writer, shared between threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.jobs import only_result
from writer import InputError, Writer


@pytest.fixture(autouse=True)
def _threads_switch_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


def test_four_threads_lose_no_key(root):
    with Writer(root, size=200) as writer, ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda n: writer.log([n], extra=[{f"{n}.{k}": n for k in range(4)}]), range(200)
            )
        )
    rows = only_result(root).to_pandas()["extra"]
    found = {key: value for row in rows for key, value in row.items() if value is not None}
    assert found == {f"{n}.{k}": n for n in range(200) for k in range(4)}


def test_a_log_that_overlaps_close_is_kept_and_a_later_one_raises(root):
    copying, closing = threading.Event(), threading.Event()

    class SlowToCopy(list):
        def __iter__(self):
            copying.set()
            closing.wait(60)
            threading.Event().wait(0.05)
            return super().__iter__()

    writer = Writer(root, size=None)
    with ThreadPoolExecutor(1) as pool:
        overlapping = pool.submit(writer.log, [0], x=SlowToCopy([5.0]))
        copying.wait(60)
        closing.set()
        writer.close()
        overlapping.result()
        with pytest.raises(InputError, match="after the Writer was closed"):
            pool.submit(writer.log, [1], x=[7.0]).result()
    assert only_result(root).metrics == {"mean:x": 5}


def test_a_close_from_inside_log_does_not_lose_the_batch_in_silence(root):
    class Interrupted(list):
        def __iter__(self):
            writer.close()  # as a signal handler would
            return super().__iter__()

    writer = Writer(root, size=None)
    with pytest.raises(InputError, match="after the Writer was closed"):
        writer.log([0], x=Interrupted([5.0]))
