import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from aggregator import parallel
from aggregator.parallel import map_in_threads


def test_one_limit_holds_however_maps_nest(monkeypatch):
    monkeypatch.setattr(parallel, "THREADS", 8)
    threads = set()

    def work(depth, number):
        threads.add(threading.get_ident())
        if not depth:
            time.sleep(0.002)
            return number
        return list(map_in_threads(lambda n: work(depth - 1, 9 * number + n), range(9)))

    found = work(3, 0)
    assert [n for outer in found for inner in outer for n in inner] == list(range(729))
    assert 1 < len(threads - {threading.get_ident()}) <= 8


def test_a_small_map_does_not_wait_behind_a_large_one():
    release, busy = threading.Event(), threading.Semaphore(0)

    def block(_):
        busy.release()
        return release.wait(60)

    with ThreadPoolExecutor(1) as other:
        large = other.submit(lambda: list(map_in_threads(block, range(20))))
        for _ in range(parallel.THREADS):
            busy.acquire()
        assert list(map_in_threads(str, range(5))) == list("01234")
        release.set()
    assert all(large.result())


def test_the_first_error_in_order_is_raised():
    def fail(number):
        time.sleep(0.01 * (number == 1))
        return 1 / (number == 0) if number < 2 else [][number]

    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(lambda _: list(map_in_threads(fail, range(4))), range(3)))
