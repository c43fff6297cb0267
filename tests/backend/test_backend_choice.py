"""Which loops get our anyio backend."""

import asyncio
import os
import subprocess
import sys
from importlib.metadata import version

import anyio
import anyio.lowlevel
import pytest
import trio
from support import needs_our_backend

import loopgroup


async def whose_backend():
    return anyio.lowlevel.current_token().backend_class.__module__.partition(".")[0]


def run_on(loop_factory):
    with asyncio.Runner(loop_factory=loop_factory) as runner:
        return runner.run(whose_backend())


@needs_our_backend
def test_our_asyncio_loops_get_ours_and_no_other_loop_does(make_group):
    assert make_group(1).submit(whose_backend).result() == "loopgroup"
    assert anyio.run(whose_backend, backend="loopgroup") == "loopgroup"
    assert run_on(loopgroup.new_event_loop) == "loopgroup"
    assert make_group(1, library="trio").submit(whose_backend).result() == "anyio"
    assert run_on(asyncio.SelectorEventLoop) == "anyio"
    assert anyio.run(whose_backend, backend="trio") == "anyio"


def test_trio_keeps_its_backend_inside_a_task_of_ours():
    async def nested():
        return trio.run(whose_backend)

    with asyncio.Runner(loop_factory=loopgroup.new_event_loop) as runner:
        assert runner.run(nested()) == "anyio"


def test_the_variable_chooses_anyios_own(monkeypatch):
    monkeypatch.setenv("LOOPGROUP_ANYIO", " Stock")
    assert run_on(loopgroup.new_event_loop) == "anyio"


@pytest.mark.parametrize("make", [loopgroup.new_event_loop, loopgroup.EventLoopGroup])
def test_a_bad_value_is_refused_by_name(monkeypatch, make):
    monkeypatch.setenv("LOOPGROUP_ANYIO", "off")
    with pytest.raises(ValueError, match=r"LOOPGROUP_ANYIO must be 'auto', or 'stock'.*'off'"):
        make()


PROGRAM = """
import logging, anyio, anyio.lowlevel, anyio._backends._asyncio, importlib.metadata
logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
{change}
import loopgroup

async def main():
    async with loopgroup.Lock():
        print(anyio.lowlevel.current_token().backend_class.__name__)

for _ in range(2):
    anyio.run(main, backend="loopgroup")
"""


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ("importlib.metadata.version = lambda name: '4.160.0'", "INFO anyio 4.160.0 runs on its"),
        pytest.param(
            "import anyio.from_thread; del anyio._core._eventloop.threadlocals",
            "WARNING this release of anyio has changed",
            marks=needs_our_backend,
        ),
    ],
)
def test_with_an_anyio_that_does_not_suit_it_steps_aside_with_one_line(change, line):
    child = subprocess.run(
        [sys.executable, "-c", PROGRAM.format(change=change)],
        capture_output=True,
        text=True,
        env={**os.environ, "LOOPGROUP_ANYIO": "auto"},
    )
    assert child.stdout.split() == ["AsyncIOBackend"] * 2, child.stderr
    [logged] = child.stderr.splitlines()
    assert logged.startswith(line)


def test_that_line_waits_for_a_loop_to_run():
    """Or it would stand above the one line that says why a server did not start."""
    change = (
        "importlib.metadata.version = lambda name: '4.160.0'\n"
        "import loopgroup; loopgroup.new_event_loop().close(); logging.info('made')"
    )
    command = [sys.executable, "-c", PROGRAM.format(change=change)]
    environment = {**os.environ, "LOOPGROUP_ANYIO": "auto"}
    child = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert [line.split()[1] for line in child.stderr.splitlines()] == ["made", "anyio"]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("stock", "its own backend, because LOOPGROUP_ANYIO is 'stock'"),
        pytest.param("auto", "loopgroup's backend", marks=needs_our_backend),
    ],
)
def test_the_demo_says_which_is_in_use(value, words):
    child = subprocess.run(
        [sys.executable, "-m", "loopgroup", "demo"],
        capture_output=True,
        text=True,
        env={**os.environ, "LOOPGROUP_ANYIO": value},
    )
    assert f"anyio {version('anyio')} runs on {words}\n" in child.stdout
