"""Run another project's tests on the stock loop and on ours, and compare the outcomes."""

import asyncio
import ipaddress
import json
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

STOCK = "stock"
SELECTORS = ["epoll", "portable"]
TIME_LIMIT = 600


class Result(NamedTuple):
    outcome: str  # "passed", "failed" or "skipped"
    details: str = ""
    logged: Sequence[str] = ()  # The kinds of error that the loop's exception handler heard of.


# ---- Fetching a suite ----


def fetch_from_pypi(name: str, folder: str) -> Path:
    """The source release of the installed version."""
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    subprocess.run([*download, f"--no-binary={name}", f"{name}=={version(name)}"], check=True)
    return _unpack(next(Path(folder).glob("*.tar.gz")))


def fetch_from_debian(package: str, release: str, folder: str) -> Path:
    """The upstream source, from this machine's Debian mirror. The system's lists are left alone."""
    targets = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    mirrors = subprocess.check_output(targets, text=True).split()
    mirror = next((each for each in mirrors if each.endswith("/debian/")), None)
    if mirror is None:
        sys.exit(f"{package}'s tests come from Debian, and apt has no Debian mirror here")
    Path(folder, "sources.list").write_text(f"deb-src {mirror} {release} main\n")
    Path(folder, "lists", "partial").mkdir(parents=True)
    settings = [
        f"Dir::Etc::SourceList={folder}/sources.list",
        "Dir::Etc::SourceParts=-",
        f"Dir::State::Lists={folder}/lists",
        f"Dir::Cache={folder}",
    ]
    apt = ["apt-get", "-qq", *(f"-o{each}" for each in settings)]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "source", "--download-only", package], cwd=folder, check=True)
    return _unpack(next(Path(folder).glob("*.orig.tar.gz")))


def _unpack(path: Path) -> Path:
    with tarfile.open(path) as archive:
        archive.extractall(path.parent / "source", filter="data")
    return next((path.parent / "source").iterdir())


# ---- In the process that runs one variant ----


class Variant:
    """Makes every new asyncio loop in this process the one under test."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.results: dict[str, Result] = {}
        self._loops_made = 0
        sys.addaudithook(_stay_on_loopback)
        factory: Any = self.new_loop
        asyncio.new_event_loop = asyncio.events.new_event_loop = factory
        if sys.version_info >= (3, 13):
            vars(asyncio)["EventLoop"] = factory
        if sys.version_info < (3, 14):
            asyncio.DefaultEventLoopPolicy.new_event_loop = factory  # type: ignore[method-assign]

    def new_loop(self) -> asyncio.AbstractEventLoop:
        self._loops_made += 1
        if self.name == STOCK:
            return asyncio.SelectorEventLoop()
        # Not before: the stock run shows how the tests do where loopgroup was never imported.
        import loopgroup

        return loopgroup.new_event_loop(selector=self.name)

    def save(self, path: str) -> None:
        if not self._loops_made:
            raise RuntimeError("no test asked for the loop under test")
        Path(path).write_text(json.dumps(self.results))


def _stay_on_loopback(event: str, args: tuple[Any, ...]) -> None:
    """A backstop for tests that a later release adds. Those known today are left out by name."""
    if event in ("socket.bind", "socket.connect", "socket.sendto"):
        if args[0].family not in (socket.AF_INET, socket.AF_INET6):
            return
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0] or "localhost"
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    try:
        allowed = ipaddress.ip_address(host).is_loopback
    except ValueError:
        allowed = host == "localhost"
    if not allowed:
        raise PermissionError(f"{event} for {host!r} would leave loopback")


# ---- In the process that compares them ----


def run_variants(command: Sequence[str], **popen: Any) -> dict[str, dict[str, Result]]:
    """Run `command variant report-file` for all variants at once."""
    began = time.monotonic()
    children = {}
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for name in [STOCK, *SELECTORS]:
                with Path(folder, f"{name}.log").open("wb") as log:
                    children[name] = subprocess.Popen(
                        [*command, name, str(Path(folder, name))],
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        **popen,
                    )
            for name, child in children.items():
                try:
                    child.wait(began + TIME_LIMIT - time.monotonic())
                except subprocess.TimeoutExpired:
                    child.kill()
                if child.wait():
                    output = Path(folder, f"{name}.log").read_text(errors="replace")
                    sys.exit(f"{output[-8000:]}\nthe {name} run ended with {child.returncode}")
                saved = json.loads(Path(folder, name).read_text())
                results[name] = {test: Result(*result) for test, result in saved.items()}
        finally:
            for child in children.values():
                child.kill()
                child.wait()
    print(f"ran for {time.monotonic() - began:.0f} s")
    return results


def compare(
    results: Mapping[str, Mapping[str, Result]], exceptions: Mapping[str, str], at_least: int
) -> int:
    """Print the counts and return an exit status. `exceptions` maps test names to reasons."""
    required = [test for test, result in results[STOCK].items() if result.outcome == "passed"]
    status = 0
    excused = set()
    summary = []
    for name, outcomes in results.items():
        kinds = [result.outcome for result in outcomes.values()]
        line = ", ".join(f"{kinds.count(kind)} {kind}" for kind in ("passed", "failed", "skipped"))
        regressions = 0
        for test in required:
            result = outcomes.get(test, Result("did not run"))
            if result.outcome == "passed":
                continue
            if test in exceptions:
                excused.add(test)
            else:
                regressions += 1
                print(f"\n==== {name}: {test}: {result.outcome}\n{result.details}")
        if name != STOCK:
            line += f"; {regressions} unexcused of those that pass on the stock loop"
        summary.append(f"{name:>9}: {line}")
        status |= bool(regressions)
    for test, result in results[STOCK].items():
        if result.outcome == "failed":
            print(f"fails on the stock loop: {test}")
    for test in sorted(excused):
        print(f"excused: {test}: {exceptions[test]}")
    print(*summary, sep="\n")
    if len(required) < at_least:
        print(f"fewer than {at_least} tests pass on the stock loop: the suite itself is broken")
        return 1
    return status
