"""anyio's own tests: every one that passes on the stock asyncio loop must pass on ours.

They come from the source release of the installed anyio, fetched with pip at each run.
"""

import asyncio
import gc
import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pytest
from comparison import STOCK, Result, Variant, compare, fetch_from_pypi, run_variants

# These look up outside names, or bind other interfaces.
BEYOND_LOOPBACK = {
    "test_bind_link_local",
    "test_connect_tcp_getaddrinfo_context",
    "test_create_connected_socket_bound_to_port",
    "test_create_connected_socket_bound_to_port_unspecified_family",
    "test_create_socket_bound_to_port",
    "test_create_unbound_socket",
    "test_happy_eyeballs",
    "test_tcp_listener_dualstack_disabled",
    "test_tcp_listener_same_port",
}
# anyio marks all of these classes "network", but the rest of their tests stay on loopback.
ON_LOOPBACK = {"TestConnectedUDPSocket", "TestTCPListener", "TestUDPSocket"}
# These reach into anyio's asyncio backend by name. tests/backend checks the same of ours.
EXCUSED = {
    "test_asyncio_worker_reused_after_cancelled_call": "it patches a WorkerThread's queue",
    "test_asyncio_worker_thread_loop_closed_during_result_report": "it joins a worker's queue",
    "test_cancel_with_nested_task_groups": "it wraps a scope's _deliver_cancellation()",
    "test_cancelled_receive_pauses_reading": "it asks the stream's _transport",
    "test_no_spin_on_done_task_in_cancel_scope": "it counts calls of _deliver_cancellation()",
}
# From 4.17, anyio's own workers outlive their loop. Ours end with it, as those of 4.16 did.
EXCUSED |= dict.fromkeys(
    ["test_asyncio_run_sync_multiple", "test_run_sync_from_thread_pooling"],
    "it expects a later run to get the same thread, from anyio's _threadpool",
)


def localhost_has_ipv6() -> bool:
    """If the hosts file does not say so, looking it up asks a name server."""
    lines = (line.partition("#")[0].split() for line in Path("/etc/hosts").read_text().splitlines())
    return any(words[:1] == ["::1"] and "localhost" in words for words in lines)


def is_wanted(item: Any) -> bool:
    group, parameters = item.parent.name, item.name.partition("[")[2]
    if item.originalname in BEYOND_LOOPBACK:
        return False
    if item.get_closest_marker("network") and group not in ON_LOOPBACK:
        return False
    if item.originalname.startswith("test_asyncio_worker_pool_"):
        return False  # These drive its WorkerThreadPool by name, and would wait for it in vain.
    if "runpytest_subprocess" in item.function.__code__.co_names:
        return False  # That process would have the stock loop in every variant.
    if "ipv6" in parameters and not localhost_has_ipv6():
        return False
    # This release miscounts a datagram's header, so each waits out its timeout on any loop.
    if group == "TestUDPSocketBackpressure" and sys.version_info[:3] == (3, 13, 0):
        return False
    return "trio" not in parameters and "uvloop" not in parameters


def join_stopping_workers() -> None:
    for thread in threading.enumerate():
        if getattr(thread, "stopping", False):
            thread.join(5)


async def wait_for_the_worker_to_start() -> None:
    while not any(
        frame.f_code.co_name == "wait_event"
        for top in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(top)
    ):
        await asyncio.sleep(0.001)


class Plugin:
    def __init__(self, variant: Variant) -> None:
        self._results = variant.results
        self._is_portable = variant.name == "portable"

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = filter(is_wanted, items)
        for item in items:
            backend = item.callspec.params.get("anyio_backend") if "[" in item.name else None
            # anyio always turns debug mode on, where we schedule by another path. Its plain runs
            # get one mode and those with eager tasks the other, the opposite way round on each
            # selector. Python 3.11 has only the plain ones.
            if isinstance(backend, tuple) and "debug" in backend[1]:
                backend[1]["debug"] = ("loop_factory" in backend[1]) != self._is_portable

    @pytest.fixture(autouse=True)
    def settle_workers(self, request: pytest.FixtureRequest) -> Iterator[None]:
        """Some tests assume that a worker thread has started or ended. Under load it has not."""
        join_stopping_workers()
        collect = gc.collect

        def join_and_collect() -> int:
            join_stopping_workers()
            return collect()

        with pytest.MonkeyPatch.context() as patch:
            if request.node.name == "test_asyncio_run_does_not_leak_event_loop":
                patch.setattr(gc, "collect", join_and_collect)
            elif request.node.name.startswith("test_cancel_wait_on_thread["):
                patch.setattr(
                    request.module, "wait_all_tasks_blocked", wait_for_the_worker_to_start
                )
            yield

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed:
            self._results[report.nodeid] = Result(report.outcome, report.longreprtext)
        elif report.when == "call":
            self._results[report.nodeid] = Result("passed")


async def whose_backend() -> str:
    from anyio.lowlevel import current_token  # Not before pytest has loaded anyio's plugin.

    return current_token().backend_class.__module__.partition(".")[0]


def run_variant(name: str, report: str, *selection: str) -> int:
    variant = Variant(name)
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={report}-tmp", *selection]
    status = pytest.main(options, plugins=[Plugin(variant)])
    variant.save(report)
    if name != STOCK and asyncio.run(whose_backend()) != "loopgroup":
        sys.exit("loopgroup stepped aside for anyio's own backend: `loopgroup demo` says why")
    return 0 if status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) else status


def main() -> int:
    print(f"anyio {version('anyio')} on Python {sys.version.split()[0]}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        results = run_variants(
            [sys.executable, str(Path(__file__).resolve())],
            cwd=fetch_from_pypi("anyio", folder),
            # Without bytecode, each of the tests' worker processes would compile pytest anew.
            env={
                **os.environ,
                "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
                "PYTHONDONTWRITEBYTECODE": "",
            },
        )
    names = {test: test.partition("[")[0].rpartition("::")[2] for test in results[STOCK]}
    exceptions = {test: EXCUSED[name] for test, name in names.items() if name in EXCUSED}
    return compare(results, exceptions, at_least=700)


if __name__ == "__main__":
    sys.exit(run_variant(*sys.argv[1:]) if sys.argv[1:] else main())
