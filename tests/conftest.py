import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = [
    "tests.support.forking.plugin",
    "tests.support.slow_mark",
    "tests.support.resuming",
    "tests.support.s3_server",
]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

collect_ignore = ["slurm"]  # `make test-slurm` runs them

LAUNCHER_PREFIXES = ("SLURM_", "TORCHELASTIC_", "OMPI_", "PMI_")
_unexpected_skips = []


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    """The tests may themselves run inside a Slurm job or under torchrun."""
    for name in list(os.environ):
        if name in ("RANK", "WORLD_SIZE") or name.startswith(LAUNCHER_PREFIXES):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True, scope="session")
def _no_waiting_for_the_disk():
    """Only a power cut shows an fsync. The programs that tests start still make theirs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)  # which also refuses a closed descriptor
        yield


@pytest.fixture
def root(tmp_path):
    return tmp_path / "evals"


@pytest.fixture(scope="session")
def data():
    """The folder of public predictions, with reference values."""
    path = os.environ.get("GATHERLESS_TEST_DATA")
    if not path:
        pytest.skip("GATHERLESS_TEST_DATA does not name the folder of reference data")
    return Path(path)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail on any skip but a GPU's")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that live on, which the collector need never visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_logreport(report):
    if report.skipped and "gpu" not in report.keywords:
        _unexpected_skips.append(report.nodeid)


def pytest_collectreport(report):
    if report.skipped:
        _unexpected_skips.append(report.nodeid)


def pytest_sessionfinish(session):
    if session.config.getoption("--no-skips") and _unexpected_skips:
        print(f"\n--no-skips: {len(_unexpected_skips)} skipped, such as {_unexpected_skips[0]}")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
