"""Tasks, loops and peers are named, and a blocked loop holds up only its own connections."""

import functools
import logging
import socket
import threading

import anyio
import pytest
from anyio.abc import SocketAttribute
from support import BACKSTOP, block_until, leaves, parked, serving, until

import loopgroup

pytestmark = pytest.mark.anyio
libraries = pytest.mark.parametrize("library", ["asyncio", "trio"])


def tasks_of(dump):
    return {task.name.rpartition(".")[2]: task for loop in dump.loops for task in loop.tasks}


@libraries
async def test_the_dump_is_one_tree_across_loops(make_group, library):
    reached = threading.Event()

    async def innermost():
        reached.set()
        await anyio.sleep_forever()

    async def child():
        await innermost()

    async def far_job():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(child, name="child")

    async def handler(stream):
        await group.loops[1 - loopgroup.current_loop().index].run(far_job)

    async with (
        make_group(library=library) as group,
        serving(group.serve_tcp, handler) as server,
        await anyio.connect_tcp(*server.address) as client,
    ):
        await until(reached.is_set)
        dump = group.dump_tasks()
        assert tasks_of(await group.run(group.dump_tasks)).keys() == tasks_of(dump).keys()
        port = client.extra(SocketAttribute.local_port)

    tasks = tasks_of(dump)
    assert tasks.keys() == {"handler", "far_job", "child"}
    assert tasks["far_job"].parent_id == tasks["handler"].id
    assert tasks["child"].parent_id == tasks["far_job"].id
    assert tasks["handler"].loop != tasks["far_job"].loop == tasks["child"].loop
    assert str(port) in tasks["handler"].connection
    assert tasks["far_job"].age >= 0
    assert tasks["child"].age is None
    frames = [frame.name.rpartition(".")[2] for frame in tasks["child"].stack]
    assert frames.index("child") < frames.index("innermost")
    depths = [line.index("+- ") for line in str(dump).splitlines() if "+- " in line]
    assert depths == [0, 3, 6]


async def test_a_job_names_the_task_that_started_it_even_after_that_has_ended(group):
    async def sleeper():
        await anyio.sleep_forever()

    async def starter():
        return group.loops[1].submit(sleeper)

    future = await group.loops[0].run(starter)
    await until(future.running)
    assert tasks_of(group.dump_tasks())["sleeper"].parent.endswith("starter")
    future.request_cancel()


def test_a_blocked_loop_is_shown_with_its_stack_and_its_jobs(group):
    blocked, turning = group.loops
    futures = [loop.submit(anyio.sleep_forever) for loop in group.loops]
    block_until(futures[1].running)
    with parked(blocked):
        blocked.execute(int)
        dump = group.dump_tasks()
    first, second = dump.loops
    assert "in park" in first.blocked_at
    assert "in park" in str(dump)
    assert [task.name.rpartition(".")[2] for task in first.tasks] == ["sleep_forever", "park"]
    assert first.queued_jobs == 1
    assert (second.name, second.blocked_at) == (turning.name, None)
    assert second.tasks[0].stack
    for future in futures:
        future.request_cancel()


def test_a_dump_starts_no_loop_and_outlives_the_group(make_group):
    with make_group() as group:
        assert [loop.tasks for loop in group.dump_tasks().loops] == [(), ()]
        assert {loop.state for loop in group.loops} == {loopgroup.LoopState.NEW}
        group.submit(int).result()
    assert "loopgroup-0: 0 running" in str(group.dump_tasks())


@libraries
def test_a_shutdown_that_times_out_names_its_stragglers(make_group, library, logs):
    release, started, logged = threading.Event(), threading.Event(), []

    async def culprit():
        started.set()
        with anyio.CancelScope(shield=True):
            await until(release.is_set)

    def release_when_logged():
        logged.extend(logs.wait_for("has not ended"))
        release.set()

    releaser = threading.Thread(target=release_when_logged)
    releaser.start()
    with (
        pytest.raises(TimeoutError, match="culprit on loopgroup-1"),
        make_group(library=library, shutdown_timeout=0.01) as group,
    ):
        group.loops[1].execute(culprit)
        assert started.wait(BACKSTOP)
    releaser.join()
    assert "in until" in logged[0]
    logs.take("still busy")  # On a starved machine, its polling can look like that.


def test_with_no_block_to_raise_in_the_log_names_them(make_group, caplog):
    caplog.set_level(logging.INFO, "loopgroup")
    group = make_group(1)
    block_until(group.submit(anyio.sleep_forever).running)
    group.shutdown_gracefully(0, 0).result(BACKSTOP)
    assert "sleep_forever on loopgroup-0" in caplog.text


def test_tasks_that_wait_for_each_other_are_still_listed():
    def task(name, parent):
        blank = {"loop": "loop", "age": None, "stack": (), "connection": None}
        return loopgroup.TaskRecord(
            id=ord(name), name=name, parent=parent, parent_id=ord(parent), **blank
        )

    tasks = task("a", "b"), task("b", "a")
    record = loopgroup.LoopRecord(name="loop", tasks=tasks, queued_jobs=0, blocked_at=None)
    assert str(loopgroup.TaskDump((record,))).splitlines()[1:] == [
        "tasks that wait for each other:",
        "+- a on loop, for b",
        "|  +- b on loop, for a",
    ]


def test_a_failure_that_nobody_waits_for_names_its_starter(loop, logs):
    loop.execute(divmod, 1, 0)
    [line] = logs.wait_for("nobody waits for")
    assert "loopgroup-0" in line
    assert "MainThread started" in line


async def test_a_handlers_exception_names_its_loop_and_its_peer(make_group):
    async def handler(stream):
        raise ZeroDivisionError

    with pytest.raises(ExceptionGroup) as caught:
        async with make_group(1) as group, serving(group.serve_tcp, handler) as server:
            with socket.create_connection(server.address, BACKSTOP) as client:
                port = client.getsockname()[1]
                await anyio.sleep(BACKSTOP)
    [note] = leaves(caught.value)[0].__notes__
    assert "loopgroup-0" in note
    assert str(port) in note


async def name_loop(stream):
    await stream.send(b"%d" % loopgroup.current_loop().index)
    await stream.receive()


@pytest.mark.parametrize("chooser", [loopgroup.round_robin, loopgroup.least_loaded])
@pytest.mark.parametrize("index", [0, 1], ids=["accepting", "other"])
async def test_new_clients_reach_a_loop_that_is_turning(make_group, chooser, index):
    def ask(address):
        with socket.create_connection(address, BACKSTOP) as client:
            return int(client.recv(1))

    async with make_group(chooser=chooser) as group, serving(group.serve_tcp, name_loop) as server:
        await group.loops[0].run(int)  # It is accepting by now.
        with parked(group.loops[index]):
            assert [ask(server.address) for _ in range(4)] == [1 - index] * 4
        await until(lambda: not server.statistics().connections)
        assert server.statistics().accepted == 4
        await until(lambda: ask(server.address) == index)


async def test_they_also_avoid_a_loop_whose_turn_is_many_short_blocking_jobs(make_group):
    answered = threading.Event()
    async with make_group(io_ratio=100) as group, serving(group.serve_tcp, name_loop) as server:
        with parked(group.loops[1]):
            slow = [group.loops[1].submit(answered.wait, 0.02) for _ in range(500)]
        await until(slow[0].done)
        for _ in range(2):
            with socket.create_connection(server.address, BACKSTOP) as client:
                assert client.recv(1) == b"0"
        answered.set()


async def test_the_dump_sees_through_an_async_generator_to_a_channel(group, loop):
    async def generate(channel):
        reached.set()
        yield await anyio.sleep_forever()

    async def consume():
        async for _ in generate(channel):
            pass

    reached = threading.Event()
    ours, theirs = socket.socketpair()
    with theirs:
        channel = await loop.register(ours)
        future = loop.submit(functools.partial(consume))
        await until(reached.is_set)
        task = tasks_of(group.dump_tasks())["consume"]
        future.request_cancel()
        assert task.connection == repr(channel)
        await channel.close()
    assert task.stack[1].name.endswith("generate")


def test_only_the_first_stragglers_are_named(make_group):
    with (
        pytest.raises(TimeoutError, match=r"and 2 more$"),
        make_group(1, shutdown_timeout=0) as group,
    ):
        block_until([group.submit(anyio.sleep_forever) for _ in range(12)][-1].running)
