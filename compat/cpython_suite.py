"""CPython's asyncio tests: every one that passes on the stock loop must pass on ours."""

import faulthandler
import importlib
import importlib.util
import sys
import unittest
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from comparison import Result, Variant, compare, run_variants

# Modules of test.test_asyncio, and the classes that put their mixins on a selector loop.
CASES = {
    "test_buffered_proto": ["BufferedProtocolSelectorTests"],
    "test_events": ["SelectEventLoopTests"],
    "test_sendfile": ["SelectEventLoopTests"],
    "test_server": ["SelectorStartServerTests", "TestServer2", "UnixServerCleanupTests"],
    "test_sock_lowlevel": ["SelectEventLoopTests"],
    "test_ssl": ["TestSSL"],
    "test_sslproto": ["SelectorStartTLSTests"],
    "test_streams": ["StreamTests"],
    "test_subprocess": ["SubprocessThreadedWatcherTests"],
}

# These bind every interface, or name outside addresses.
BEYOND_LOOPBACK = {
    "test_create_server",
    "test_create_server_addr_in_use",
    "test_create_server_dual_stack",
    "test_create_server_multiple_hosts_ipv4",
    "test_create_server_multiple_hosts_ipv6",
    "test_create_server_reuse_port",
    "test_create_server_sock",
    "test_create_server_trsock",
    "test_server_close",
}

# Only tests of the stock loop's private attributes belong here.
EXCEPTIONS = {
    "test_ssl.TestSSL.test_flush_before_shutdown": "it calls into transport._ssl_protocol",
    "test_ssl.TestSSL.test_remote_shutdown_receives_trailing_data": (
        "it calls transport._test__append_write_backlog()"
    ),
}

TEST_TIME_LIMIT = 60


def load_tests(variant: Variant) -> Iterator[tuple[str, unittest.TestCase]]:
    hooks = dict.fromkeys(["create_event_loop", "new_loop"], staticmethod(variant.new_loop))
    for module_name, class_names in CASES.items():
        module = importlib.import_module(f"test.test_asyncio.{module_name}")
        for class_name in class_names:
            if not hasattr(module, class_name):
                continue  # Some are newer than this Python.
            case: Any = type(class_name, (getattr(module, class_name),), hooks)
            for name in unittest.defaultTestLoader.getTestCaseNames(case):
                if name not in BEYOND_LOOPBACK:
                    yield f"{module_name}.{class_name}.{name}", case(name)


def run_variant(name: str, report: str) -> int:
    variant = Variant(name)
    for test_name, test in load_tests(variant):
        print(test_name, flush=True)
        faulthandler.dump_traceback_later(TEST_TIME_LIMIT, exit=True)
        seen = unittest.TestResult()
        unittest.TestSuite([test]).run(seen)
        if seen.wasSuccessful():
            variant.results[test_name] = Result("skipped" if seen.skipped else "passed")
        else:
            details = "\n".join(text for _, text in seen.errors + seen.failures)
            variant.results[test_name] = Result("failed", details)
    variant.save(report)
    return 0


def main() -> int:
    if not (importlib.util.find_spec("test") and importlib.util.find_spec("test.test_asyncio")):
        sys.exit(
            f"{sys.executable} has no test.test_asyncio package, so nothing was run: use an "
            "interpreter that ships CPython's tests, such as pyenv's; conda's leave them out"
        )
    print(f"test.test_asyncio of Python {sys.version.split()[0]}", flush=True)
    results = run_variants([sys.executable, str(Path(__file__).resolve())])
    return compare(results, EXCEPTIONS, at_least=200)


if __name__ == "__main__":
    sys.exit(run_variant(*sys.argv[1:]) if sys.argv[1:] else main())
