"""A cancellation that fires only once, and meets another cancellation or a failure."""

import asyncio
import contextlib
import functools
import signal

import anyio
import pytest
import trio.testing
from support import BACKSTOP, leaves, until

libraries = pytest.mark.parametrize("library", ["asyncio", "trio"])


async def clean_up_with(group, started, on_host, error=None):
    try:
        await group.run_on_host(started)
        await anyio.sleep_forever()
    finally:
        with anyio.CancelScope(shield=True):
            await group.run_on_host(on_host)
        if error is not None:
            raise error


@libraries
def test_a_ctrl_c_during_a_clean_up_that_fails_is_raised_with_the_failure(make_group, library):
    async def ctrl_c():
        signal.raise_signal(signal.SIGINT)
        await trio.testing.wait_all_tasks_blocked()

    async def main():
        async with make_group(library=library) as group:
            with pytest.raises(KeyboardInterrupt) as caught, trio.CancelScope() as scope:
                await group.run(clean_up_with, group, scope.cancel, ctrl_c, ValueError())
        assert isinstance(caught.value.__cause__, ValueError)

    trio.run(main)


@libraries
@pytest.mark.parametrize("error", [None, ValueError], ids=["clean", "failing"])
def test_a_task_cancel_while_a_task_group_cleans_up_is_not_lost(make_group, library, error):
    raised = []

    async def open_block(group):
        cancel_task = asyncio.current_task().cancel
        try:
            async with group.create_task_group() as tasks:
                cancel_scope = tasks.cancel_scope.cancel
                tasks.start_soon(clean_up_with, group, cancel_scope, cancel_task, error)
                await anyio.sleep_forever()
        except ExceptionGroup as failures:
            raised.extend(map(type, leaves(failures)))
        await asyncio.sleep(BACKSTOP)

    async def main():
        async with make_group(library=library) as group:
            task = asyncio.create_task(open_block(group))
            await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())
    assert raised == ([error] if error else [])


@pytest.mark.parametrize("block", ["task group", "as_completed", "per loop", "pool", "connection"])
def test_a_timeout_does_not_replace_a_failure_on_its_way_through_a_block(make_group, block):
    class Connection:
        async def aclose(self):
            await asyncio.sleep(0)

    async def connect():
        return Connection()

    @contextlib.asynccontextmanager
    async def lent(group):
        async with group.open_pool(connect) as pool, pool.acquire():
            yield

    open_block = {
        "task group": lambda group: group.create_task_group(),
        "as_completed": lambda group: group.as_completed(anyio.sleep, [BACKSTOP]),
        "per loop": lambda group: group.open_per_loop(contextlib.nullcontext),
        "pool": lambda group: group.open_pool(connect),
        "connection": lent,
    }[block]

    async def main():
        async with make_group() as group:
            with pytest.raises((ValueError, ExceptionGroup)) as caught:
                async with asyncio.timeout(None) as timeout, open_block(group):
                    expire = functools.partial(timeout.reschedule, 0)
                    await group.run(clean_up_with, group, expire, int, ValueError())
            assert list(map(type, leaves(caught.value))) == [ValueError]
            assert await group.run(abs, -1) == 1  # The timeout took its cancellation back.

    asyncio.run(main())


def test_closing_the_waiting_coroutine_cancels_the_work(loop):
    async def main():
        waiting = loop.run(anyio.sleep_forever)
        waiting.send(None)
        assert loop.statistics().unfinished_jobs == 1
        waiting.close()
        await until(lambda: not loop.statistics().unfinished_jobs)

    asyncio.run(main())
