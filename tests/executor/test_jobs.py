"""run, submit and execute."""

import asyncio
import concurrent.futures
import contextvars
import functools
import gc
import math
import threading
import traceback
import weakref

import anyio
import pytest
import sniffio
import trio
from support import BACKSTOP, parked

import loopgroup

pytestmark = pytest.mark.anyio
variable = contextvars.ContextVar("variable", default="unset")


async def double(number):
    await anyio.sleep(0)
    return 2 * number


async def test_run_takes_functions_and_async_functions(group):
    assert await group.run(pow, 2, 5) == 32
    assert await group.run(double, 4) == 8
    assert await group.run(functools.partial(double, 5)) == 10
    assert await group.run(lambda: double(6)) == 12


async def test_an_exception_keeps_the_frames_on_the_loop(group):
    async def deep_inside():
        raise KeyError("lost")

    with pytest.raises(KeyError) as caught:
        await group.run(deep_inside)
    assert "deep_inside" in "".join(traceback.format_exception(caught.value))


class Fatal(BaseException):
    pass


@pytest.mark.parametrize("kind", [SystemExit, Fatal, GeneratorExit, KeyboardInterrupt])
def test_any_exception_reaches_the_waiter_and_the_loop_goes_on(loop, kind):
    def plain():
        raise kind

    async def asynchronous():
        await anyio.sleep(0)
        raise kind

    for fn in (plain, asynchronous):
        assert type(loop.submit(fn).exception(BACKSTOP)) is kind
    assert loop.submit(int).result(BACKSTOP) == 0


def test_system_exit_in_a_bare_callback_is_logged_and_the_loop_goes_on(loop, logs):
    def leave():
        raise SystemExit(3)

    loop.execute(lambda: asyncio.get_running_loop().call_soon(leave))
    logs.wait_for("SystemExit: 3")
    assert loop.submit(int).result(BACKSTOP) == 0


@pytest.mark.parametrize("debug", ["", "1"])
@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_jobs_start_in_order_whether_plain_or_async(make_group, library, debug, monkeypatch, logs):
    monkeypatch.setenv("PYTHONASYNCIODEBUG", debug)
    started = []

    async def note(number):
        started.append(number)
        await anyio.sleep(0)

    with make_group(1, library=library) as group, parked(group.loops[0]):
        for number in range(200):
            group.execute(note if number % 3 else started.append, number)
    assert started == list(range(200))
    logs.take("Executing")  # Debug mode's remarks on a crowded machine.


async def test_a_job_has_a_copy_of_the_callers_context_but_the_loops_library(group):
    async def look():
        await anyio.sleep(0)
        seen = variable.get(), sniffio.current_async_library()
        variable.set("changed")
        return seen

    variable.set("caller's")
    assert await group.run(look) == ("caller's", "asyncio")
    assert await group.run(sniffio.current_async_library) == "asyncio"
    assert variable.get() == "caller's"


@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_a_group_does_not_keep_its_makers_context_alive(make_group, library):
    class Large:
        pass

    token = variable.set(Large())
    large = weakref.ref(variable.get())
    with make_group(1, library=library) as group:
        group.submit(int).result(BACKSTOP)
        variable.reset(token)
        group.submit(int).result(BACKSTOP)
        gc.collect()
        assert large() is None


async def test_loops_can_await_each_other_and_themselves(group):
    first, second = group.loops

    async def there_and_back():
        return await second.run(first.run, first.run, loopgroup.current_loop)

    assert await first.run(there_and_back) is first


async def test_asyncio_code_runs_on_a_loop_whatever_the_host(group):
    async def only_asyncio():
        async with asyncio.timeout(BACKSTOP), asyncio.TaskGroup() as tasks:
            child = tasks.create_task(asyncio.to_thread(pow, 2, 3))
        return child.result()

    assert await group.run(only_asyncio) == 8


async def test_the_current_loop_and_group_follow_the_thread(group, loop):
    assert await loop.run(loopgroup.current_loop) is loop
    assert await loop.run(loopgroup.current_group) is group
    assert [await loop.run(each.in_loop) for each in group.loops] == [True, False]
    assert not loop.in_loop()
    for ask in (loopgroup.current_loop, loopgroup.current_group):
        with pytest.raises(RuntimeError, match=r"group\.run"):
            ask()


@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_anyio_accepts_the_token(make_group, library):
    async def where():
        return loopgroup.current_loop(), sniffio.current_async_library()

    with make_group(library=library) as group:
        loop = group.loops[1]
        assert anyio.from_thread.run(where, token=loop.token) == (loop, library)


def test_a_failure_of_execute_goes_to_the_loops_exception_handler(loop):
    seen = concurrent.futures.Future()

    def install():
        asyncio.get_running_loop().set_exception_handler(lambda _, c: seen.set_result(c))

    loop.execute(install)
    loop.execute(divmod, 1, 0)
    assert isinstance(seen.result(BACKSTOP)["exception"], ZeroDivisionError)


def test_a_failure_is_logged_only_if_nobody_looks(loop, logs):
    looked_at, ignored = loop.submit(int, "seen"), loop.submit(int, "ignored")
    concurrent.futures.wait([ignored], BACKSTOP)
    assert looked_at.exception()
    loop.submit(int).result(BACKSTOP)
    del looked_at, ignored
    gc.collect()
    assert len(logs.take("'ignored'")) == 1


def test_an_async_job_that_nothing_refers_to_is_not_collected(make_group):
    cleaned_up = threading.Event()

    async def forgotten():
        try:
            await asyncio.get_running_loop().create_future()
        finally:
            cleaned_up.set()

    with make_group(1) as group:
        future = group.submit(forgotten)
        group.submit(gc.collect).result(BACKSTOP)
        assert not cleaned_up.is_set()
        future.request_cancel()
    assert cleaned_up.is_set()


async def test_a_trio_call_on_an_asyncio_loop_names_the_option(group):
    with pytest.raises(RuntimeError) as caught:
        await group.run(trio.sleep, 1)
    assert 'library="trio"' in caught.value.__notes__[0]


async def test_bad_arguments_raise_at_the_call(group):
    with pytest.raises(TypeError, match="pass `fn, arg`"):
        await group.run(double(1))
    for call in (group.submit, group.execute, functools.partial(group.schedule, 1)):
        with pytest.raises(TypeError, match="coroutine object"):
            call(double(1))
        with pytest.raises(TypeError, match="must be a function"):
            call(None)
    with pytest.raises(ValueError, match="NaN"):
        group.schedule(math.nan, int)
    with pytest.raises(ValueError, match="period"):
        group.schedule_at_fixed_rate(0, 0, int)
    with pytest.raises(ValueError, match="initial_delay"):
        group.schedule_with_fixed_delay(-1, 1, int)
    assert {loop.state for loop in group.loops} == {loopgroup.LoopState.NEW}


@pytest.mark.parametrize(
    "options",
    [
        {"loops": 0},
        {"library": "curio"},
        {"selector": "kpoll"},
        {"io_ratio": 0},
        {"io_ratio": 101},
        {"max_pending": 0},
        {"max_sleep": 0},
        {"quiet_period": 16},
        {"blocked_after": math.nan},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        loopgroup.EventLoopGroup(**options)
