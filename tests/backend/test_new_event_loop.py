"""What new_event_loop() offers besides stream transports."""

import asyncio
import contextlib
import contextvars
import os
import signal
import socket
import sys
import threading
import weakref

import pytest
from support import until

import loopgroup

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend(selector):
    return "asyncio", {"loop_factory": lambda: loopgroup.new_event_loop(selector=selector)}


@pytest.fixture
async def aio():
    return asyncio.get_running_loop()


def test_it_is_a_loop_factory_with_no_thread_or_group():
    async def main():
        with pytest.raises(RuntimeError, match="no group"):
            loopgroup.current_group()
        return asyncio.get_running_loop(), set(threading.enumerate())

    before = set(threading.enumerate())
    with asyncio.Runner(loop_factory=loopgroup.new_event_loop) as runner:
        aio, threads = runner.run(main())
    assert isinstance(aio, asyncio.AbstractEventLoop) and aio.is_closed()
    assert threads <= before
    for schedule in (aio.call_soon, aio.call_soon_threadsafe):
        with pytest.raises(RuntimeError, match="closed"):
            schedule(print)


@pytest.mark.parametrize("debug", [False, True])
async def test_callbacks_keep_their_order_and_context(aio, debug):
    aio.set_debug(debug)
    aio.slow_callback_duration = 99
    variable, seen, done = contextvars.ContextVar("variable"), [], aio.create_future()
    now = aio.time()
    variable.set("context")
    aio.call_at(now + 0.002, done.set_result, None)
    timer = aio.call_at(now + 0.001, lambda: seen.append(variable.get()))
    aio.call_at(now, seen.append, "cancelled").cancel()
    aio.call_soon(seen.append, 1)
    aio.call_soon_threadsafe(seen.append, 2)
    aio.call_soon(seen.append, "cancelled").cancel()
    aio.call_soon(seen.append, 3)
    variable.set("changed")
    assert timer.when() == now + 0.001
    await done
    assert seen == [1, 2, 3, "context"]


async def test_udp(aio):
    class Inbox(asyncio.DatagramProtocol, asyncio.Queue):
        def datagram_received(self, data, address):
            self.put_nowait((data, address))

    transport, inbox = await aio.create_datagram_endpoint(Inbox, local_addr=("127.0.0.1", 0))
    with contextlib.closing(transport), socket.socket(type=socket.SOCK_DGRAM) as peer:
        peer.bind(("127.0.0.1", 0))
        peer.setblocking(False)
        await aio.sock_sendto(peer, b"ping", transport.get_extra_info("sockname"))
        assert await inbox.get() == (b"ping", peer.getsockname())
        transport.sendto(b"pong", peer.getsockname())
        assert (await aio.sock_recvfrom(peer, 10))[0] == b"pong"
        assert "read=polling" in repr(transport)


async def test_sock_methods(aio):
    payload = os.urandom(3_000_000)
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as client:
        listener.setblocking(False)
        client.setblocking(False)
        (server, _), _ = await asyncio.gather(
            aio.sock_accept(listener), aio.sock_connect(client, listener.getsockname())
        )
        with server:
            sending = asyncio.create_task(aio.sock_sendall(client, payload))
            received = bytearray(len(payload))
            rest = memoryview(received)
            while rest:
                rest = rest[await aio.sock_recv_into(server, rest) :]
            await sending
            client.close()
            assert await aio.sock_recv(server, 1) == b""
    assert received == payload


async def test_readers_and_writers(aio):
    ours, theirs = socket.socketpair()
    readable, writable = asyncio.Event(), asyncio.Event()
    with ours, theirs:
        aio.add_reader(ours, readable.set)
        aio.add_writer(ours.fileno(), writable.set)
        await writable.wait()
        assert aio.remove_writer(ours) and not aio.remove_writer(ours)
        assert not readable.is_set()
        theirs.send(b"x")
        await readable.wait()
        assert aio.remove_reader(ours.fileno()) and not aio.remove_reader(ours)


async def test_a_transports_socket_takes_no_reader(aio):
    ours, theirs = socket.socketpair()
    transport, _ = await aio.create_connection(asyncio.Protocol, sock=ours)
    with theirs, contextlib.closing(transport), pytest.raises(RuntimeError, match="transport"):
        aio.add_reader(ours, print)


async def test_pipes(aio):
    out, into = os.pipe()
    reader = asyncio.StreamReader()
    await aio.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(out, "rb"))
    writer, _ = await aio.connect_write_pipe(asyncio.Protocol, os.fdopen(into, "wb"))
    writer.write(b"x" * 500_000)
    writer.write_eof()
    assert await reader.read() == b"x" * 500_000


async def test_subprocesses():
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_shell("cat; exit 3", stdin=pipe, stdout=pipe)
    assert await child.communicate(b"x" * 500_000) == (b"x" * 500_000, None)
    assert child.returncode == 3


async def test_signals(aio):
    caught = aio.create_future()
    aio.add_signal_handler(signal.SIGUSR1, caught.set_result, "caught")
    await asyncio.to_thread(os.kill, os.getpid(), signal.SIGUSR1)
    assert await caught == "caught"
    assert aio.remove_signal_handler(signal.SIGUSR1)


def test_ctrl_c_wakes_a_sleeping_loop_and_cancels_main(selector):
    async def main():
        turn = asyncio.get_running_loop().turn

        def interrupt():
            while not turn.doorbell.asleep:
                os.sched_yield()
            os.kill(os.getpid(), signal.SIGINT)

        with contextlib.suppress(asyncio.CancelledError):
            interrupting = asyncio.to_thread(interrupt)
            await asyncio.gather(interrupting, asyncio.Event().wait())
        return "cancelled"

    with asyncio.Runner(loop_factory=lambda: loopgroup.new_event_loop(selector=selector)) as runner:
        assert runner.run(main()) == "cancelled"


async def test_dns(aio):
    found = await aio.getaddrinfo("localhost", 80, family=socket.AF_INET, type=socket.SOCK_STREAM)
    assert found[0][4] == ("127.0.0.1", 80)
    numeric = socket.NI_NUMERICHOST | socket.NI_NUMERICSERV
    assert await aio.getnameinfo(("127.0.0.1", 80), numeric) == ("127.0.0.1", "80")


async def test_executors(aio, group):
    assert await aio.run_in_executor(None, threading.get_ident) != threading.get_ident()
    assert await aio.run_in_executor(group, loopgroup.current_group) is group


@pytest.mark.parametrize("debug", [False, True])
def test_methods_that_were_looked_up_early_follow_the_loops_state(debug):
    aio, made = loopgroup.new_event_loop(), []
    aio.set_debug(debug)
    create_task, is_running = aio.create_task, aio.is_running

    async def ask():
        return is_running(), asyncio.current_task().get_name()

    def factory(loop, coro, **options):
        made.append(asyncio.Task(coro, loop=loop, **options))
        return made[-1]

    with contextlib.closing(aio):
        assert not is_running()
        assert aio.run_until_complete(create_task(ask(), name="a")) == (True, "a")
        assert not is_running()
        aio.set_task_factory(factory)
        aio.run_until_complete(task := create_task(ask()))
        aio.set_task_factory(None)
        aio.run_until_complete(create_task(ask()))
        assert made == [task]
    with contextlib.closing(ask()) as late, pytest.raises(RuntimeError, match="closed"):
        create_task(late)


async def test_task_factories(aio):
    class Special(asyncio.Task):
        pass

    aio.set_task_factory(lambda loop, coro, **options: Special(coro, loop=loop, **options))
    task = asyncio.create_task(asyncio.sleep(0, 7), name="seven")
    assert (type(task), task.get_name(), await task) == (Special, "seven", 7)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="new in Python 3.12")
async def test_eager_tasks(aio):
    async def two_steps():
        steps.append(1)
        await asyncio.sleep(0)
        steps.append(2)

    steps = []
    aio.set_task_factory(asyncio.eager_task_factory)
    task = asyncio.create_task(two_steps())
    assert steps == [1]
    await task
    assert steps == [1, 2]


async def test_debug_mode_checks_threads_and_callbacks(aio):
    aio.set_debug(True)
    aio.slow_callback_duration = 99
    for call in (lambda: aio.call_soon(print), lambda: aio.call_later(1, print)):
        with pytest.raises(RuntimeError, match="Non-thread-safe"):
            await asyncio.to_thread(call)
    with pytest.raises(TypeError, match="coroutines"):
        aio.call_soon(asyncio.sleep)


async def test_debug_mode_names_a_slow_task(aio, logs):
    aio.set_debug(True)
    aio.slow_callback_duration = 0
    await asyncio.create_task(asyncio.sleep(0), name="sluggard")
    aio.set_debug(False)
    await asyncio.sleep(0)
    assert any("name='sluggard'" in warning for warning in logs.take("Executing"))


@pytest.mark.parametrize("debug", [False, True])
async def test_a_failing_callback_reaches_the_handler_in_its_own_context(aio, debug):
    variable, reports = contextvars.ContextVar("variable", default=None), []
    aio.set_debug(debug)
    aio.slow_callback_duration = 99
    aio.set_exception_handler(lambda _, context: reports.append((context, variable.get())))
    context = contextvars.Context()
    context.run(variable.set, "its own")
    aio.call_soon(int, "x", context=context)
    await until(lambda: reports)
    [(report, seen)] = reports
    assert isinstance(report["exception"], ValueError)
    assert report["message"].startswith("Exception in callback int(")
    assert ("source_traceback" in report) == debug
    if sys.version_info >= (3, 12):
        assert seen == "its own"


async def test_a_removed_writer_lets_go_of_its_arguments(aio):
    # As sock_connect() does it: otherwise its future, and so its error, is in a cycle.
    with socket.socket() as sock:
        future = aio.create_future()
        handle = aio._add_writer(sock.fileno(), print, future)
        future = weakref.ref(future)
        aio.remove_writer(sock)
    assert handle.cancelled() and future() is None
