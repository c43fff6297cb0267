"""What anyio's own tests of these streams cannot show: several threads, and exact cancellation."""

import asyncio
import gc
import random
import threading

import anyio
import pytest
from support import BACKSTOP, parked, until

import loopgroup

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("size", [0, 3])
@pytest.mark.parametrize("library", ["asyncio", "trio"])
async def test_under_cancellation_each_item_arrives_once_and_in_order(make_group, library, size):
    send, receive = loopgroup.create_memory_object_stream(size)
    count, received = 150, [[], [], []]

    async def attempt(dice, operation, *args):
        """Repeat it until a run of it is not cut short."""
        while True:
            delay = dice.choice([0, 0.00005, 0.0005, BACKSTOP])
            if dice.random() < 0.5 or anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
                with anyio.move_on_after(delay):
                    return await operation(*args)
            else:
                try:
                    async with asyncio.timeout(delay):
                        return await operation(*args)
                except TimeoutError:
                    pass
            assert delay != BACKSTOP, "a wake-up was lost"

    async def produce(stream, name):
        dice = random.Random(name)
        with stream:
            for number in range(count):
                await attempt(dice, stream.send, (name, number))
                assert stream.statistics().current_buffer_used <= size + len(received)

    async def consume(stream, name):
        dice = random.Random(-name)
        with stream, pytest.raises(anyio.EndOfStream):
            while True:
                received[name].append(await attempt(dice, stream.receive))

    async with (
        make_group(library=library) as group,
        group.create_task_group() as on_loops,
        anyio.create_task_group() as on_host,
    ):
        with send, receive:
            for name, tasks in enumerate([on_loops, on_loops, on_host]):
                tasks.start_soon(produce, send.clone(), name)
            for name, tasks in enumerate([on_loops, on_loops, on_host]):
                tasks.start_soon(consume, receive.clone(), name)

    everything = sorted(item for items in received for item in items)
    assert everything == [(name, number) for name in range(3) for number in range(count)]
    for items in received:
        for name in range(3):
            numbers = [number for sender, number in items if sender == name]
            assert numbers == sorted(numbers)


async def test_plain_threads_use_the_nowait_calls(loop):
    send, receive = loopgroup.create_memory_object_stream[str]()
    with send, receive:
        receiving = loop.submit(receive.receive)
        await until(lambda: send.statistics().tasks_waiting_receive)
        await anyio.to_thread.run_sync(send.send_nowait, "to a loop")
        assert await receiving == "to a loop"
        sending = loop.submit(send.send, "to a thread")
        await until(lambda: send.statistics().tasks_waiting_send)
        assert await anyio.to_thread.run_sync(receive.receive_nowait) == "to a thread"
        await sending


async def task_of(loop, fn, *args):
    return await loop.run(lambda: asyncio.ensure_future(fn(*args)))


async def test_an_item_passes_on_from_a_receiver_that_is_cancelled_after_it_was_chosen(group):
    send, receive = loopgroup.create_memory_object_stream()
    first, second = group.loops
    with send, receive:
        chosen = await task_of(first, receive.receive)
        await until(lambda: send.statistics().tasks_waiting_receive == 1)
        successor = second.submit(receive.receive)
        await until(lambda: send.statistics().tasks_waiting_receive == 2)
        with parked(first):
            chosen.get_loop().call_soon_threadsafe(chosen.cancel)
            send.send_nowait("item")
            send.close()  # The successor must not be told that the stream has ended.
        assert await successor == "item"
        await until(chosen.cancelled)


async def test_a_send_that_is_cancelled_too_late_returns_and_the_task_is_still_cancelled(loop):
    send, receive = loopgroup.create_memory_object_stream()
    returned = threading.Event()

    async def send_and_sleep():
        await send.send("item")
        returned.set()
        await anyio.sleep_forever()

    with send, receive:
        task = await task_of(loop, send_and_sleep)
        await until(lambda: send.statistics().tasks_waiting_send)
        with parked(loop):
            task.get_loop().call_soon_threadsafe(task.cancel)
            assert receive.receive_nowait() == "item"
        await until(task.cancelled)
        assert returned.is_set()


async def test_closing_one_clone_ends_only_its_own_waits(group):
    send, receive = loopgroup.create_memory_object_stream()
    with send, receive, receive.clone() as clone:
        kept = group.submit(receive.receive)
        closed = group.submit(clone.receive)
        await until(lambda: send.statistics().tasks_waiting_receive == 2)
        clone.close()
        with pytest.raises(anyio.ClosedResourceError):
            await closed
        await send.send("item")
        assert await kept == "item"


async def test_cancelled_waits_leave_nothing_behind():
    send, receive = loopgroup.create_memory_object_stream()
    with send, receive:
        for operation in (receive.receive, lambda: send.send("unsent")):
            with anyio.move_on_after(0.001):
                await operation()
        assert send.statistics() == (0, 0, 1, 1, 0, 0)


async def test_a_full_or_closed_stream_refuses_as_anyios_does():
    send, receive = loopgroup.create_memory_object_stream()
    async with send, receive:
        for call in (receive.receive_nowait, lambda: send.send_nowait(1)):
            with pytest.raises(anyio.WouldBlock):
                call()
        receive.close()
        with pytest.raises(anyio.BrokenResourceError):
            await send.send(1)
    for call in (send.clone, lambda: send.send_nowait(1)):
        with pytest.raises(anyio.ClosedResourceError):
            call()


@pytest.mark.parametrize("size", [-1, 1.5, "1"])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ValueError, match="max_buffer_size"):
        loopgroup.create_memory_object_stream(size)


def test_an_item_type_and_an_unclosed_end_are_warned_of():
    with pytest.warns(DeprecationWarning, match="item_type"):
        send, receive = loopgroup.create_memory_object_stream(0, int)
    send.close()
    with pytest.warns(ResourceWarning, match="Unclosed <MemoryObjectReceiveStream"):
        del receive
        gc.collect()
