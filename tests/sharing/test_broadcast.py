import random

import anyio
import pytest
from support import BACKSTOP, block_until, serving, until

import loopgroup

pytestmark = pytest.mark.anyio


async def read_all(inbox):
    with inbox:
        return [item async for item in inbox]


@pytest.mark.parametrize("library", ["asyncio", "trio"])
async def test_under_cancellation_all_get_each_item_once_in_one_order(make_group, library):
    news, seen = loopgroup.Broadcast(), [[], [], []]

    async def read(inbox, name):
        dice = random.Random(name)
        with inbox, pytest.raises(anyio.EndOfStream):
            while True:
                delay = dice.choice([0, 0.00005, BACKSTOP])
                with anyio.move_on_after(delay) as scope:
                    seen[name].append(await inbox.receive())
                assert not (scope.cancelled_caught and delay == BACKSTOP), "a wake-up was lost"

    async def publish(name):
        for number in range(150):
            news.publish((name, number))
            await anyio.sleep(0.0001 * (number % 10 == 0))

    async with (
        make_group(library=library) as group,
        group.create_task_group() as on_loops,
        anyio.create_task_group() as on_host,
    ):
        for name, tasks in enumerate([on_loops, on_loops, on_host]):
            tasks.start_soon(read, news.subscribe(), name)
        with news:
            async with group.create_task_group() as publishers:
                publishers.start_soon(publish, 0)
                publishers.start_soon(publish, 1)
                await publish(2)
    assert seen[0] == seen[1] == seen[2]
    by_publisher = sorted(seen[0], key=lambda item: item[0])
    assert by_publisher == [(name, number) for name in range(3) for number in range(150)]


async def test_a_slow_subscriber_reads_its_buffer_and_is_then_told():
    news = loopgroup.Broadcast(max_buffer_size=2)
    with news.subscribe() as slow, news.subscribe() as quick:
        for item in range(4):
            news.publish(item)
            assert quick.receive_nowait() == item
        news.close()
        assert [await slow.receive(), await slow.receive()] == [0, 1]
        with pytest.raises(loopgroup.SlowSubscriberError, match="more than 2 items behind"):
            await slow.receive()


async def test_or_it_loses_its_oldest_and_can_count_them():
    with loopgroup.Broadcast(2, slow="drop_oldest") as news:
        inbox = news.subscribe()
        for item in range(5):
            news.publish(item)
    assert await read_all(inbox) == [3, 4]
    assert inbox.dropped == 3


async def test_a_slow_subscriber_costs_a_service_only_that_connection(group):
    async def handler(stream):
        news = loopgroup.Broadcast(1)
        with news.subscribe() as inbox:
            news.publish(1)
            news.publish(2)
            await read_all(inbox)

    async with (
        serving(group.serve_tcp, handler) as server,
        await anyio.connect_tcp(*server.address),
    ):
        await until(lambda: server.statistics().peer_errors)


def test_one_publish_wakes_each_loop_once(group):
    news = loopgroup.Broadcast()
    readers = [group.submit(news.subscribe().receive) for _ in range(400)]
    for loop in group.loops:
        loop.submit(anyio.wait_all_tasks_blocked).result()
    before = [loop.statistics().wakeups for loop in group.loops]
    news.publish("item")
    block_until(lambda: all(reader.done() for reader in readers))
    assert {reader.result() for reader in readers} == {"item"}
    for loop, earlier in zip(group.loops, before, strict=True):
        assert loop.statistics().wakeups - earlier <= 1


async def test_closing_ends_waits_and_refuses_later_use(loop):
    news = loopgroup.Broadcast()
    left, stays = news.subscribe(), news.subscribe()
    reads = [loop.submit(left.receive), loop.submit(read_all, stays)]
    await loop.run(anyio.wait_all_tasks_blocked)
    with pytest.raises(anyio.WouldBlock):
        left.receive_nowait()
    await left.aclose()
    with pytest.raises(anyio.ClosedResourceError):
        await reads[0]
    news.publish("last")
    news.close()
    assert await reads[1] == ["last"]
    assert await read_all(news.subscribe()) == []
    with pytest.raises(anyio.ClosedResourceError):
        news.publish("late")


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="max_buffer_size must be at least 1"):
        loopgroup.Broadcast(0)
    with pytest.raises(ValueError, match="'close' or 'drop_oldest'"):
        loopgroup.Broadcast(slow="wait")
