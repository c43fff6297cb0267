"""Every async test runs on both hosts, and every test with a group on both selectors.

Each test also fails if it leaves a thread or a descriptor behind, or logs an error that it
did not expect.
"""

import gc
import logging
import os
import signal
import threading
import time

import programs
import pytest
from hypothesis import HealthCheck, settings

import loopgroup
from loopgroup._selectors.choice import HAS_NATIVE

HOSTS = ["asyncio", "trio"]
SELECTORS = ["epoll", "portable"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--host", action="append", choices=HOSTS, help="default: both")
    parser.addoption("--selector", action="append", choices=SELECTORS, help="default: both")


def pytest_configure(config):
    # A shell starts background jobs with SIGINT ignored, and subprocesses would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Hypothesis asks the collector who refers to an object, and no_leaks freezes the answer.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random`")
    config.addinivalue_line("markers", "native: needs the compiled epoll selector")
    config.addinivalue_line("markers", "needs(*programs): runs these, which may not be installed")


def pytest_runtest_setup(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    needs_native = item.get_closest_marker("native") or any(p == "epoll" for p in parameters)
    if needs_native and not HAS_NATIVE and not os.environ.get("CI"):
        pytest.skip("the native selector is not built")
    programs.require(name for mark in item.iter_markers("needs") for name in mark.args)


def pytest_generate_tests(metafunc):
    for name, option, default in [("host", "--host", HOSTS), ("selector", "--selector", SELECTORS)]:
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, metafunc.config.getoption(option) or default)


@pytest.fixture
def anyio_backend(host):
    return host


@pytest.fixture(autouse=True)
def patient_standby(monkeypatch):
    """On a loaded machine a loop may stand still for 80 ms, and lose its share of connections."""
    monkeypatch.setattr("loopgroup._services.standby._LOOK_EVERY", 0.25)


@pytest.fixture
def make_group(selector):
    """Groups on the selector under test, which never wake unasked, so a lost wake-up hangs."""
    groups = []

    def make(loops=2, **options):
        groups.append(
            loopgroup.EventLoopGroup(loops, **{"selector": selector, "max_sleep": None, **options})
        )
        return groups[-1]

    yield make
    for group in groups:
        group.shutdown_gracefully(0, 1).result(10)
        group.shutdown()


@pytest.fixture
def group(make_group):
    with make_group(shutdown_timeout=5) as group:
        yield group


@pytest.fixture
def loop(group):
    return group.loops[0]


class Logs(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self._records = []
        self._arrived = threading.Condition()

    def emit(self, record):
        with self._arrived:
            self._records.append(self.format(record))
            self._arrived.notify_all()

    def take(self, text=""):
        """Remove and return the warnings and errors, tracebacks included, that contain `text`."""
        with self._arrived:
            taken = [record for record in self._records if text in record]
            self._records = [record for record in self._records if text not in record]
        return taken

    def wait_for(self, text):
        with self._arrived:
            assert self._arrived.wait_for(lambda: any(text in r for r in self._records), 10), text
        return self.take(text)


@pytest.fixture(autouse=True)
def logs():
    logs = Logs()
    loggers = [logging.getLogger(name) for name in ("loopgroup", "asyncio", "concurrent.futures")]
    for logger in loggers:
        logger.addHandler(logs)
    yield logs
    for logger in loggers:
        logger.removeHandler(logs)
    assert logs.take() == [], "unexpected warnings or errors were logged"


def _is_kept_by_a_library(thread):
    """Trio keeps idle threads for ten seconds, whoever asked for them. So does anyio from 4.17."""
    is_in_anyios_pool = type(thread).__module__.startswith("anyio.") and hasattr(thread, "pool")
    return thread.name.startswith("Trio ") or is_in_anyios_pool


def _resources():
    threads = {t for t in threading.enumerate() if not _is_kept_by_a_library(t)}
    return threads, len(os.listdir("/dev/fd"))


@pytest.fixture(autouse=True)
def no_leaks(logs):
    threads, descriptors = _resources()
    yield
    # A task that was dropped unfinished, or a socket unclosed, complains when collected.
    gc.collect()
    gc.freeze()  # Keeps the next collection as quick as this test was small.
    deadline = time.monotonic() + 5
    for thread in _resources()[0] - threads:
        assert not thread.name.startswith("loopgroup"), f"{thread} was not joined"
        thread.join(deadline - time.monotonic())  # anyio's workers are told to end, not joined.
    threads_now, descriptors_now = _resources()
    assert threads_now <= threads
    assert descriptors_now <= descriptors
