"""anyio with backend="loopgroup"."""

import asyncio
import subprocess
import sys
import threading

import anyio
import pytest
import sniffio
from anyio.from_thread import start_blocking_portal

import loopgroup
from loopgroup._aio.private import AsyncioLoop


@pytest.fixture
def anyio_backend(selector):
    return "loopgroup", {"loops": 3, "selector": selector}


async def check_surroundings(selector):
    aio, group = asyncio.get_running_loop(), loopgroup.current_group()
    assert type(aio) is AsyncioLoop
    assert aio.turn.poller.selector.name == selector
    assert sniffio.current_async_library() == "asyncio"
    assert [loop.selector_name for loop in group.loops] == [selector] * 3
    assert await group.run(loopgroup.current_group) is group
    assert await anyio.to_thread.run_sync(anyio.from_thread.run, anyio.sleep, 0) is None
    return group, threading.current_thread()


def assert_nothing_lingers(group):
    assert group.termination_future.done()
    assert sniffio.current_async_library_cvar.get() is None
    with pytest.raises(RuntimeError, match="no group"):
        loopgroup.current_group()


def run(main, *args, **options):
    return anyio.run(main, *args, backend="loopgroup", backend_options=options)


def test_anyio_run_uses_the_calling_thread_and_opens_a_group(selector):
    group, thread = run(check_surroundings, selector, loops=3, selector=selector)
    assert thread is threading.current_thread()
    assert_nothing_lingers(group)


def test_a_blocking_portal_runs_on_the_backend(anyio_backend, selector):
    with start_blocking_portal(*anyio_backend) as portal:
        group, thread = portal.call(check_surroundings, selector)
    assert thread is not threading.current_thread()
    assert_nothing_lingers(group)


@pytest.fixture
async def group_of_a_fixture():
    yield loopgroup.current_group()
    assert await loopgroup.current_group().run(abs, -1) == 1


@pytest.mark.anyio
async def test_the_anyio_backend_fixture_accepts_the_name(selector, group_of_a_fixture):
    group, _ = await check_surroundings(selector)
    assert group is group_of_a_fixture


def test_the_main_task_is_named_after_its_function():
    async def main():
        return anyio.get_current_task().name

    assert run(main) == anyio.run(main)


def test_work_that_outlives_main_finishes_and_can_reach_the_host():
    async def main():
        host, group = asyncio.get_running_loop(), loopgroup.current_group()

        async def call_back_when_closing():
            while loopgroup.current_loop().state is loopgroup.LoopState.RUNNING:
                await asyncio.sleep(0.001)
            return await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(asyncio.sleep(0, "reached"), host)
            )

        return group.submit(call_back_when_closing)

    assert run(main).result(0) == "reached"


def test_a_failure_of_main_cancels_the_groups_work():
    left = []

    async def main():
        left.extend([loopgroup.current_group(), loopgroup.current_group().submit(anyio.sleep, 99)])
        raise KeyError("main")

    with pytest.raises(KeyError, match="main"):
        run(main)
    assert left[1].cancelled()
    assert_nothing_lingers(left[0])


@pytest.mark.parametrize("debug", [False, True])
def test_the_debug_option(debug):
    async def main():
        return asyncio.get_running_loop().get_debug()

    assert run(main, debug=debug) is debug


def test_an_unknown_option_lists_the_known():
    with pytest.raises(ValueError, match=r"no option 'use_uvloop': it takes loops, .*, debug$"):
        run(anyio.sleep, 0, use_uvloop=True)


@pytest.mark.parametrize(("option", "value"), [("loops", 0), ("selector", "magic")])
def test_a_bad_option_raises_before_main_runs(option, value):
    with pytest.raises(ValueError, match=option):
        run(pytest.fail, **{option: value})
    assert sniffio.current_async_library_cvar.get() is None


WITHOUT_THE_TABLE = """
import sys, types
import anyio, anyio._backends._asyncio, anyio._core._eventloop as real

# anyio's own functions keep their globals; only an import of the name fails.
renamed = sys.modules[real.__name__] = types.ModuleType(real.__name__)
vars(renamed).update({k: v for k, v in vars(real).items() if k != "loaded_backends"})
import loopgroup

async def main():
    async with loopgroup.EventLoopGroup(1) as group:
        print(await group.run(abs, -7))

assert not hasattr(sys.modules["anyio._backends._loopgroup"], "anything")
anyio.run(main, backend_options={"loop_factory": loopgroup.new_event_loop})
anyio.run(main, backend="loopgroup")
"""


def test_without_anyios_table_only_the_named_backend_fails():
    child = subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_TABLE], capture_output=True, text=True
    )
    assert child.stdout == "7\n", child.stderr
    last_line = child.stderr.splitlines()[-1]
    assert last_line.startswith("LookupError")
    assert '{"loop_factory": loopgroup.new_event_loop}' in last_line
