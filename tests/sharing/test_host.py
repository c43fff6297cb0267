"""Reaching the host, the group's clock and a loop's values from elsewhere."""

import asyncio
import contextlib
import contextvars
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import sniffio
import trio
from support import block_until, until

import loopgroup
from loopgroup.testing import ManualClock

pytestmark = pytest.mark.anyio
libraries = pytest.mark.parametrize("library", ["asyncio", "trio"])
colour = contextvars.ContextVar("colour")


@libraries
async def test_run_on_host_runs_functions_and_async_functions_there(make_group, library, host):
    event = anyio.Event()

    def where():
        return threading.get_ident(), sniffio.current_async_library(), colour.get()

    async def where_later():
        await event.wait()
        return where()

    async def job():
        colour.set("red")
        await group.run_on_host(event.set)
        with pytest.raises(ZeroDivisionError):
            await group.run_on_host(divmod, 1, 0)
        return await group.run_on_host(where), await group.run_on_host(where_later)

    async with make_group(library=library) as group:
        assert await group.run(job) == ((threading.get_ident(), host, "red"),) * 2
        assert await group.run_on_host(abs, -1) == 1


@libraries
async def test_cancelling_it_waits_for_the_clean_up_on_the_host(make_group, library):
    steps = []

    async def on_host():
        steps.append("started")
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.001)
            steps.append("cleaned up")

    async with make_group(library=library) as group:
        async with group.create_task_group() as tasks:
            tasks.start_soon(group.run_on_host, on_host)
            await until(lambda: steps)
            tasks.cancel_scope.cancel()
        assert steps == ["started", "cleaned up"]


async def test_a_call_that_the_host_has_not_started_is_withdrawn(make_group):
    calls = []

    async def give_up():
        with anyio.move_on_after(0.001):
            await group.run_on_host(calls.append, 1)

    async with make_group() as group:
        future = group.submit(give_up)
        block_until(future.done)
    assert calls == []


async def test_the_host_serves_calls_while_its_block_is_being_left(make_group):
    async def job():
        await until(lambda: group.loops[0].state is loopgroup.LoopState.CLOSING)
        return await group.run_on_host(abs, -1)

    async with make_group() as group:
        future = group.submit(job)
    assert future.result() == 1
    with pytest.raises(loopgroup.LoopClosedError, match="has left the group's block"):
        await group.run_on_host(abs, -1)


def test_without_an_async_host_it_says_so(group):
    with pytest.raises(RuntimeError, match="no async host"):
        group.submit(group.run_on_host, abs, -1).result()


def test_the_backends_group_has_a_host():
    async def main():
        group = loopgroup.current_group()
        return await group.run(group.run_on_host, threading.get_ident)

    assert anyio.run(main, backend="loopgroup") == threading.get_ident()


@libraries
@pytest.mark.parametrize("make_clock", [lambda: None, ManualClock], ids=["real", "manual"])
async def test_all_loops_have_the_groups_clock(make_group, library, make_clock):
    async def now():
        return anyio.current_time()

    async with make_group(library=library, clock=make_clock()) as group:
        times = [group.time(), *[await loop.run(now) for loop in group.loops], group.time()]
    assert times == sorted(times)


async def in_own_executor(fn):
    with ThreadPoolExecutor(1) as executor:
        return await asyncio.get_running_loop().run_in_executor(executor, fn)


@pytest.mark.parametrize(
    ("library", "to_thread"),
    [
        ("asyncio", anyio.to_thread.run_sync),
        ("asyncio", asyncio.to_thread),
        ("asyncio", in_own_executor),
        ("trio", anyio.to_thread.run_sync),
        ("trio", trio.to_thread.run_sync),
    ],
)
async def test_a_worker_thread_gets_its_loops_values(make_group, library, to_thread):
    local = loopgroup.LoopLocal(loopgroup.current_loop)

    @contextlib.asynccontextmanager
    async def own_loop():
        yield loopgroup.current_loop()

    async with make_group(library=library) as group, group.open_per_loop(own_loop) as opened:
        for loop in group.loops * 2:
            assert await loop.run(to_thread, local.get) is loop
            assert await loop.run(to_thread, opened.get) is loop
        with pytest.raises(ZeroDivisionError):
            await group.run(to_thread, loopgroup.LoopLocal(lambda: 1 / 0).get)
    with pytest.raises(RuntimeError, match="not one of a group's loops"):
        await anyio.to_thread.run_sync(local.get)


def test_a_call_that_was_accepted_as_the_block_ended_still_runs(make_group):
    async def main():
        async with make_group() as group:
            group.shutdown()
            # Its first step comes just before the block's last.
            late = asyncio.ensure_future(group.run_on_host(abs, -1))
        return await late

    assert asyncio.run(main()) == 1


def test_somebody_elses_patch_on_the_hosts_loop_is_left_alone(make_group):
    async def main():
        host = asyncio.get_running_loop()
        host.call_soon = patch = functools.partial(host.call_soon)
        async with make_group() as group:
            assert await group.run(abs, -1) == 1
            assert host.call_soon is patch
        assert host.call_soon is patch

    asyncio.run(main())
