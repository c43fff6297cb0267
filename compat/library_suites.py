"""Other libraries' own tests: `python compat/library_suites.py [name...]`.

A test counts against us if it fails on our loop and not on the stock one, or if our loop's
exception handler hears of an error that the stock one's does not. The tests are fetched at each
run. To save time, the stock loop runs only those that failed or logged on ours.
"""

import asyncio
import functools
import gc
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pytest
from comparison import STOCK, TIME_LIMIT, Result, Variant, fetch_from_debian, fetch_from_pypi

OURS = "epoll"
OWN_NETWORK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]

# Only tests of a difference that docs/backend.md lists belong here.
EXCUSED = {
    "test_keepalive_expires_on_time": "it replaces loop.time, which timers ignore",
    "test_explicit_socket": "it expects a socket subclass's send and recv to be called",
}


class Suite(NamedTuple):
    fetch: Callable[[str], Path]
    files: Sequence[str]  # Those that put a real loop on real sockets.
    at_least: int  # With fewer passes, the suite itself is broken.
    left_out: Sequence[str] = ()  # Parts of names. These would leave loopback, unless noted.
    options: Sequence[str] = ()
    import_from: str = ""  # The folder of the package, if the installed one will not do.


SUITES = {
    "aiohttp": Suite(
        functools.partial(fetch_from_pypi, "aiohttp"),
        [
            f"tests/test_{name}.py"
            for name in (
                "client_functional",
                "client_ws_functional",
                "web_functional",
                "web_runner",
                "web_sendfile_functional",
                "web_server",
                "web_websocket_functional",
            )
        ],
        at_least=600,
        left_out=["test_tcpsite_ephemeral_port"],
        options=["--aiohttp-fast", "-p", "pytest_mock"],
    ),
    "aiosmtpd": Suite(
        functools.partial(fetch_from_pypi, "aiosmtpd"),
        [
            f"aiosmtpd/tests/test_{name}.py"
            for name in ("lmtp", "proxyprotocol", "smtp", "smtps", "smtpsmuggling", "starttls")
        ],
        at_least=300,
        left_out=["test_eof_received"],  # It can hang on the stock loop too.
        options=["-p", "pytest_mock"],
        import_from=".",
    ),
    "httpcore": Suite(
        functools.partial(fetch_from_pypi, "httpcore"),
        # Most of these have a mock network, but its pool is built on anyio's scopes and locks.
        ["tests/_async", "tests/test_cancellations.py"],
        at_least=60,
        left_out=["trio", "test_connection_pool_concurrency"],  # They run on trio alone.
        options=["-p", "anyio.pytest_plugin", "-p", "pytest_httpbin.plugin"],
    ),
    "httpx": Suite(
        functools.partial(fetch_from_pypi, "httpx"),
        ["tests/client/test_async_client.py", "tests/test_timeouts.py"],
        at_least=25,
        left_out=["test_connect_timeout", "trio"],
        options=["-p", "anyio.pytest_plugin"],
    ),
    "websockets": Suite(
        # Its releases on PyPI have no tests.
        functools.partial(fetch_from_debian, "python-websockets", "trixie"),
        [
            *(f"tests/asyncio/test_{name}.py" for name in ("client", "connection", "server")),
            "tests/legacy/test_client_server.py",
        ],
        at_least=400,
        import_from="src",
    ),
}


# ---- In the process that runs the tests ----


class Plugin:
    def __init__(self, suite: Suite, only: list[str], results: dict[str, Result]) -> None:
        self._suite = suite
        self._only = set(only)
        self._results = results
        self._logged: list[tuple[str, str]] = []

    def note_logged(self, context: dict[str, Any]) -> None:
        error, message = context.get("exception"), str(context.get("message"))
        kind = message.partition("\n")[0] if error is None else type(error).__name__
        self._logged.append((kind, repr(context)))

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [
            item
            for item in items
            if (not self._only or item.nodeid in self._only)
            and not any(part in item.nodeid for part in self._suite.left_out)
        ]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        result = self._results.get(report.nodeid, Result("passed"))
        if not report.passed and result.outcome != "failed":
            result = Result(report.outcome, report.longreprtext)
        self._results[report.nodeid] = result

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        gc.collect()  # What this test dropped must not be logged against a later one.
        gc.freeze()  # Keeps the next collection quick.
        logged, self._logged = self._logged, []
        outcome, details, _ = self._results[nodeid]
        details = "\n".join([details, *(line for _, line in logged)])
        self._results[nodeid] = Result(outcome, details, sorted({kind for kind, _ in logged}))


class UsersRunner(asyncio.Runner):
    """unittest turns debug mode on, where we take other paths than users meet."""

    def __init__(self, *, debug: bool | None = None, **options: Any) -> None:
        super().__init__(**options)


def run_here(name: str, loop: str, report: str) -> int:
    suite, variant = SUITES[name], Variant(loop)
    plugin = Plugin(suite, json.load(sys.stdin), variant.results)
    stock_handler = asyncio.BaseEventLoop.call_exception_handler

    def call_exception_handler(self: asyncio.BaseEventLoop, context: dict[str, Any]) -> None:
        plugin.note_logged(context)
        stock_handler(self, context)

    asyncio.BaseEventLoop.call_exception_handler = call_exception_handler
    asyncio.Runner = UsersRunner
    socket.gethostname = lambda: "localhost"  # smtplib looks it up, which could ask a name server.
    # Their own settings ask for coverage, and make errors of a newer Python's warnings.
    options = ["-q", "-c", os.devnull, "--rootdir=.", f"--basetemp={report}-tmp", "--tb=short"]
    options += ["-p", "no:cacheprovider", "-p", "pytest_timeout", "--timeout=30", *suite.options]
    status = pytest.main([*options, *suite.files], plugins=[plugin])
    variant.save(report)
    return 0 if status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) else status


# ---- In the process that compares ----


@functools.cache
def isolation() -> list[str]:
    """Many containers forbid it. The tests stay on loopback there too: see `Variant`."""
    is_allowed = not subprocess.run(["env", *OWN_NETWORK, "true"], capture_output=True).returncode
    print("in a network namespace" if is_allowed else "on this machine's loopback", flush=True)
    return OWN_NETWORK if is_allowed else []


def run(name: str, source: Path, loop: str, only: Sequence[str] = ()) -> dict[str, Result]:
    environment = {
        **os.environ,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPATH": SUITES[name].import_from,
        "WEBSOCKETS_TESTS_TIMEOUT_FACTOR": "20",
    }
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report")
        child = subprocess.run(
            [*isolation(), sys.executable, Path(__file__).resolve(), "--run", name, loop, report],
            input=json.dumps(only),
            cwd=source,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=TIME_LIMIT,
        )
        if child.returncode:
            sys.exit(f"{child.stdout[-8000:]}\n{name} on {loop} ended with {child.returncode}")
        return {test: Result(*each) for test, each in json.loads(report.read_text()).items()}


def worse_than(stock: dict[str, Result], ours: dict[str, Result]) -> Iterator[str]:
    for test, result in ours.items():
        theirs = stock.get(test, Result("passed"))
        fails_alone = result.outcome == "failed" and theirs.outcome != "failed"
        if fails_alone or set(result.logged) - set(theirs.logged):
            yield test


def check(name: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        source = SUITES[name].fetch(folder)
        ours = run(name, source, OURS)
        suspects = []
        for test in worse_than({}, ours):
            if reason := EXCUSED.get(test.rpartition("::")[2].partition("[")[0]):
                print(f"excused: {test}: {reason}")
            else:
                suspects.append(test)
        stock = run(name, source, STOCK, suspects) if suspects else {}
        suspects = list(worse_than(stock, {test: ours[test] for test in suspects}))
        # Many of these tests go by the clock, and a busy machine fails them on any loop.
        again = run(name, source, OURS, suspects) if suspects else {}
    faults = list(worse_than(stock, again))
    for test in suspects:
        verdict = "worse than on the stock loop" if test in faults else "worse only the first time"
        print(f"\n==== {test}: {verdict}\n{ours[test].details}")
    for test, result in stock.items():
        if result.outcome == "failed":
            print(f"fails on the stock loop too: {test}")
    outcomes = [result.outcome for result in ours.values()]
    counts = ", ".join(f"{outcomes.count(each)} {each}" for each in ("passed", "failed", "skipped"))
    print(f"{source.name}: {counts}; {len(faults)} worse than on the stock loop", flush=True)
    if is_broken := outcomes.count("passed") < SUITES[name].at_least:
        print(f"fewer than {SUITES[name].at_least} tests pass: the suite itself is broken")
    return not (faults or is_broken)


def main(names: Sequence[str]) -> int:
    if unknown := set(names) - set(SUITES):
        sys.exit(f"no suite is named {', '.join(sorted(unknown))}: choose from {', '.join(SUITES)}")
    began = time.monotonic()
    passed = [check(name) for name in names or SUITES]
    used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    print(f"ran for {time.monotonic() - began:.0f} s, and used {used:.0f} s of CPU")
    return not all(passed)


if __name__ == "__main__":
    sys.exit(run_here(*sys.argv[2:]) if sys.argv[1:2] == ["--run"] else main(sys.argv[1:]))
