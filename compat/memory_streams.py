"""anyio's own tests of its memory object streams, run against ours, on asyncio and trio."""

import os
import sys
import tempfile

import anyio
import pytest
from comparison import fetch_from_pypi

import loopgroup

AT_LEAST = 50


class Tally:
    def __init__(self) -> None:
        self.passed = 0

    def pytest_collection_modifyitems(self, items: list[pytest.Function]) -> None:
        for item in items:
            assert item.module.create_memory_object_stream is loopgroup.create_memory_object_stream

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.passed += report.when == "call" and report.passed


def main() -> int:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    anyio.create_memory_object_stream = loopgroup.create_memory_object_stream
    tally = Tally()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(fetch_from_pypi("anyio", folder))
        options = [
            "-q",
            "-k",
            "not uvloop",
            "-p",
            "no:cacheprovider",
            "-W",
            "ignore::pytest.PytestAssertRewriteWarning",
        ]
        status = pytest.main([*options, "tests/streams/test_memory.py"], plugins=[tally])
    if tally.passed < AT_LEAST:
        sys.exit(f"fewer than {AT_LEAST} tests passed")
    return status


if __name__ == "__main__":
    sys.exit(main())
