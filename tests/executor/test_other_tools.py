"""Tracers, test clocks and debuggers, which reach into a loop from outside."""

import asyncio
import contextvars
import socket
import time

import anyio
import pytest
from support import BACKSTOP

variable = contextvars.ContextVar("variable")


def without_keywords(loop, coroutine):
    return asyncio.Task(coroutine, loop=loop)


def wrapping(loop, coroutine, **options):
    async def traced():
        return await coroutine

    return asyncio.Task(traced(), loop=loop, **options)


def following_up(loop, coroutine):
    task = asyncio.Task(coroutine, loop=loop)
    loop.call_soon(task.get_name)
    return task


FACTORIES = [without_keywords, wrapping, following_up]
FACTORIES += filter(None, [vars(asyncio).get("eager_task_factory")])


def set_factory(factory):
    asyncio.get_running_loop().set_task_factory(factory)


@pytest.mark.parametrize("factory", FACTORIES)
def test_a_task_factory_makes_each_jobs_task(loop, factory):
    made, order = [], []

    def record(loop, coroutine):
        made.append(coroutine.__qualname__)
        return factory(loop, coroutine)

    async def job(pauses):
        order.append(variable.get())
        for _ in range(pauses):
            await asyncio.sleep(0)
        return asyncio.current_task().get_coro() is not None

    loop.execute(set_factory, record)
    variable.set("async")
    calls = (job, 0), (job, 2), (order.append, "plain")
    futures = loop.submit(lambda: [loop.submit(*call) for call in calls]).result(BACKSTOP)
    assert [future.result(BACKSTOP) for future in futures] == [True, True, None]
    assert order == ["async", "async", "plain"]
    assert made == [job.__qualname__] * 2
    endless = loop.submit(anyio.sleep_forever)
    loop.submit(int).result(BACKSTOP)
    endless.request_cancel()
    anyio.run(endless.wait)
    assert endless.cancelled()


def test_a_hosts_task_factory_sees_run_on_host(make_group):
    made = []

    async def main():
        set_factory(lambda loop, coroutine: made.append(1) or without_keywords(loop, coroutine))
        async with make_group(1) as group:
            assert await group.run(group.run_on_host, abs, -1) == 1
        set_factory(None)

    asyncio.run(main())
    assert made == [1]


def test_a_task_factory_that_fails_fails_only_the_job(loop):
    async def fail_first():
        raise ZeroDivisionError

    for factory in (
        lambda loop, coroutine: 1 / 0,
        lambda loop, coroutine: asyncio.Task(fail_first(), loop=loop),
    ):
        loop.execute(set_factory, factory)
        assert isinstance(loop.submit(asyncio.sleep, 0).exception(BACKSTOP), ZeroDivisionError)
    loop.execute(set_factory, None)
    assert loop.submit(asyncio.sleep, 0, 1).result(BACKSTOP) == 1


@pytest.mark.parametrize("library", ["asyncio", "trio"])
@pytest.mark.parametrize("offset", [1e9, -1e3])
def test_a_replaced_monotonic_clock_does_not_move_timers(make_group, monkeypatch, library, offset):
    real = time.monotonic
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: real() + offset)
        group = make_group(1, library=library)
    began = real()
    group.submit(anyio.sleep, 0.01).result(BACKSTOP)
    group.schedule(0.01, int).result(BACKSTOP)
    assert real() - began >= 0.02


@pytest.mark.parametrize("face", ["stream", "messages"])
def test_anext_is_a_coroutine_that_debuggers_can_read(make_group, face):
    async def main():
        ours, theirs = socket.socketpair()
        async with make_group(1) as group:
            stream = getattr(await group.register(ours), face)()
            waiting = asyncio.create_task(anext(stream))
            assert type(waiting.get_coro()) is type(asyncio.current_task().get_coro())
            theirs.send(b"x")
            assert await waiting == b"x"
        theirs.close()

    asyncio.run(main())
