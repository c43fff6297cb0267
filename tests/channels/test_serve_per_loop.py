"""Another library's server on every loop."""

import asyncio
import collections
import contextlib
import contextvars
import functools
import socket
import struct
import sys
import threading

import anyio
import pytest
import trio
from channel_support import dial, in_thread, is_cut_off, read_exactly, read_to_eof, reset
from support import BACKSTOP, leaves, parked, serving, until
from tls_support import client_context, server_context

import loopgroup
from loopgroup.testing import ManualClock

pytestmark = pytest.mark.anyio
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="other kernels cannot be told")


def here():
    return loopgroup.current_loop().index


async def tell_loop(reader, writer):
    """Answer each byte with the number of the loop."""
    with contextlib.suppress(ConnectionError):
        while await reader.read(1):
            writer.write(b"%d" % here())
    writer.close()
    with contextlib.suppress(ConnectionError):
        await writer.wait_closed()


def streams(sock, **options):
    return asyncio.start_server(tell_loop, sock=sock, **options)


def ask(sock):
    sock.sendall(b"?")
    return int(read_exactly(sock, 1))


def ask_once(server):
    with dial(server) as sock:
        return ask(sock)


def is_refused(server):
    try:
        dial(server).close()
    except ConnectionRefusedError:
        return True
    return False


class Noted:
    """`streams`, with a record of the loops that have entered and left."""

    def __init__(self):
        self.entered, self.left, self.servers, self.socks = [], [], {}, []

    @contextlib.asynccontextmanager
    async def __call__(self, sock):
        self.socks.append(sock)
        async with await streams(sock) as self.servers[here()]:
            self.entered.append(here())
            yield
        await asyncio.sleep(0)
        self.left.append(here())


@contextlib.asynccontextmanager
async def by_itself(sock):
    """It accepts by itself, on asyncio or trio, and finishes what it has accepted."""

    async def answer(stream):
        async with stream:
            await stream.receive(1)
            await stream.send(b"%d" % here())

    async with anyio.create_task_group() as handlers:
        listener = await anyio.abc.SocketListener.from_socket(sock)
        async with listener, anyio.create_task_group() as accepting:
            accepting.start_soon(listener.serve, answer, handlers)
            yield
            accepting.cancel_scope.cancel()


# ---- Placement ----


async def test_the_chooser_places_connections_and_the_server_counts_them(make_group):
    def chooser(loops):
        picks = iter([0, 2, 2, 1, 0])  # The first is the loop that accepts.
        return lambda: loops[next(picks)]

    async with (
        make_group(3, chooser=chooser) as group,
        serving(group.serve_per_loop, streams) as server,
    ):
        with contextlib.ExitStack() as stack:
            socks = [stack.enter_context(dial(server)) for _ in range(4)]
            assert [ask(sock) for sock in socks] == [2, 2, 1, 0]
            assert server.statistics() == loopgroup.ServerStatistics(4, 4, 0, 0, 0)
            reset(socks[0])
        await until(lambda: not server.statistics().connections)
        assert server.statistics().peer_errors == 1


async def test_it_reports_once_every_loop_has_entered_with_a_socket_of_its_own(group):
    noted = Noted()
    async with serving(group.serve_per_loop, noted) as server:
        assert sorted(noted.entered) == [0, 1]
        assert len({sock.fileno() for sock in noted.socks}) == 2
        assert {sock.getsockname() for sock in noted.socks} == {server.address}
    assert sorted(noted.left) == [0, 1]


async def test_each_of_two_sockets_has_its_own_server_on_each_loop(group, monkeypatch):
    hosts = ["127.0.0.1", "127.0.0.2"]
    found = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (host, 0)) for host in hosts]

    def open_server(sock):
        def greet(reader, writer):
            writer.write(f"{host} {here()}".encode())
            writer.close()

        host = sock.getsockname()[0]
        return asyncio.start_server(greet, sock=sock)

    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: found)
    async with serving(group.serve_per_loop, open_server, host="both.test") as server:
        for host in hosts:
            greetings = set()
            for _ in range(2):
                with socket.socket() as sock:
                    sock.connect((host, server.port))
                    greetings.add(read_to_eof(sock).decode())
            assert greetings == {f"{host} 0", f"{host} 1"}


@pytest.mark.parametrize("blocked", [0, 1])
async def test_connections_go_round_a_blocked_loop(group, blocked):
    async with serving(group.serve_per_loop, streams) as server:
        with parked(group.loops[blocked]):
            assert [ask_once(server) for _ in range(4)] == [1 - blocked] * 4


async def test_tls_is_the_librarys_and_a_handshake_counts_towards_the_limit(group):
    open_server = functools.partial(streams, ssl=server_context())
    async with serving(group.serve_per_loop, open_server, max_connections=2) as server:
        with client_context().wrap_socket(dial(server), server_hostname="127.0.0.1") as secure:
            assert ask(secure) in (0, 1)
            with dial(server) as silent, dial(server) as third:
                assert is_cut_off(third)
                silent.sendall(b"this is no TLS hello")
                await until(lambda: server.statistics().connections == 1)
                assert server.statistics() == loopgroup.ServerStatistics(1, 2, 1, 1, 0)


@linux_only
@pytest.mark.parametrize("is_late", [False, True])
async def test_our_backlog_wins(group, is_late):
    servers = {}

    async def open_server(sock):
        servers[here()] = await streams(sock, backlog=3, start_serving=not is_late)
        return servers[here()]

    async with serving(group.serve_per_loop, open_server, backlog=77):
        await group.run_on_each(lambda: servers[here()].start_serving())
        info = servers[0].sockets[0].getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 32)
        assert struct.unpack_from("I", info, 28) == (77,)  # For a listener, tcpi_sacked is this.


async def test_a_connection_has_the_socket_options_and_its_servers_context(group):
    name, seen = contextvars.ContextVar("name"), []

    def note(reader, writer):
        sock = writer.get_extra_info("socket")
        seen.append((name.get(), sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)))
        name.set("a client's")
        writer.close()

    def open_server(sock):
        name.set(name.get() + " and the server's")
        return asyncio.start_server(note, sock=sock)

    name.set("the caller's")
    delay = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 0)]
    async with serving(group.serve_per_loop, open_server, socket_options=delay) as server:
        for _ in range(4):
            with dial(server) as sock:
                assert is_cut_off(sock)
    assert seen == [("the caller's and the server's", 0)] * 4


async def test_two_services_can_share_a_port_and_debug_mode_changes_nothing(group):
    def debug():
        asyncio.get_running_loop().set_debug(True)
        asyncio.get_running_loop().slow_callback_duration = BACKSTOP

    await group.run_on_each(debug)
    async with (
        serving(group.serve_per_loop, streams, reuse_port=True) as old,
        serving(group.serve_per_loop, streams, old.port, reuse_port=True) as new,
    ):
        await old.drain()
        assert {ask_once(new), ask_once(new)} == {0, 1}
        assert (old.statistics().accepted, new.statistics().accepted) == (0, 2)


async def test_only_loops_whose_server_is_serving_get_connections(group):
    servers = {}

    async def open_server(sock):
        servers[here()] = await streams(sock, start_serving=False)
        return servers[here()]

    async with serving(group.serve_per_loop, open_server) as server:
        with dial(server) as early:
            await group.loops[1].run(servers[1].start_serving)
            assert [ask(early), ask_once(server), ask_once(server)] == [1, 1, 1]
        await group.loops[0].run(servers[0].start_serving)
        await group.loops[1].run(servers[1].close)
        assert [ask_once(server), ask_once(server)] == [0, 0]
        assert server.statistics().accepted == 5
        await group.loops[0].run(servers[0].close)
        with dial(server) as last:
            assert is_cut_off(last)
        await group.run_on_each(int)  # It stops accepting, and then its loop closes the listener.
        await group.run_on_each(int)
        assert is_refused(server)


async def test_a_protocol_factory_that_raises_costs_one_connection(group, logs):
    def open_server(sock):
        return asyncio.get_running_loop().create_server(lambda: 1 / 0, sock=sock)

    async with serving(group.serve_per_loop, open_server, max_connections=1) as server:
        for _ in range(2):
            with dial(server) as sock:
                assert is_cut_off(sock)
            assert len(logs.wait_for("ZeroDivisionError")) == 1
            await until(lambda: not server.statistics().connections)


# ---- A library that accepts by itself ----


@pytest.mark.parametrize("library", ["asyncio", "trio"])
async def test_a_library_may_accept_by_itself(make_group, library):
    async with (
        make_group(library=library) as group,
        serving(group.serve_per_loop, by_itself) as server,
    ):
        for blocked in (0, 1):
            with parked(group.loops[blocked]):
                assert ask_once(server) == 1 - blocked
        assert server.statistics().accepted == 0
        await server.drain()
        assert is_refused(server)


async def test_trios_own_listener_takes_the_socket(make_group):
    @contextlib.asynccontextmanager
    async def open_server(sock):
        listener = trio.SocketListener(trio.socket.from_stdlib_socket(sock))
        async with trio.open_nursery() as nursery:
            await nursery.start(trio.serve_listeners, lambda s: s.send_all(b"hi"), [listener])
            yield
            nursery.cancel_scope.cancel()

    async with (
        make_group(library="trio") as group,
        serving(group.serve_per_loop, open_server) as server,
    ):
        with dial(server) as sock:
            assert read_to_eof(sock) == b"hi"


# ---- Draining ----


async def test_a_drain_refuses_clients_leaves_each_context_and_waits_for_connections(group):
    noted = Noted()
    async with anyio.create_task_group() as tasks:
        server = await tasks.start(group.serve_per_loop, noted)
        with dial(server) as sock:
            index = ask(sock)
            draining = group.submit(server.drain)
            await until(lambda: not any(each.is_serving() for each in noted.servers.values()))
            assert is_refused(server)
            assert ask(sock) == index
            assert not draining.done()
        await draining
        assert sorted(noted.left) == [0, 1]


@linux_only
async def test_stop_accepting_refuses_clients_while_the_contexts_go_on(group):
    noted = Noted()
    async with serving(group.serve_per_loop, noted) as server:
        with dial(server) as sock:
            index = ask(sock)
            server.stop_accepting()
            await group.run_on_each(int)
            assert is_refused(server)
            assert (ask(sock), noted.left) == (index, [])


@pytest.mark.parametrize("is_secure", [False, True])
@pytest.mark.parametrize("speaks", [False, True])
async def test_a_new_connection_gets_a_moment_for_its_request(make_group, is_secure, speaks):
    clock, left = ManualClock(), threading.Event()

    @contextlib.asynccontextmanager
    async def open_server(sock):
        server = await streams(sock, ssl=server_context() if is_secure else None)
        yield
        server.close()
        left.set()

    async with (
        make_group(1, clock=clock) as group,
        serving(group.serve_per_loop, open_server) as server,
    ):
        with contextlib.ExitStack() as stack:
            sock = stack.enter_context(dial(server))
            draining = group.submit(server.drain)
            await clock.advance(0.4)
            assert not left.is_set()
            if speaks and is_secure:
                secure = client_context().wrap_socket(sock, server_hostname="127.0.0.1")
                sock = stack.enter_context(secure)
            assert not speaks or ask(sock) == 0
            await clock.advance(0.02 if speaks else 0.2)
            assert left.is_set()
            if is_secure and not speaks:
                assert is_cut_off(sock)
        await draining


async def test_a_handshake_neither_holds_up_a_librarys_shutdown_nor_ends_during_it(group):
    may_leave = threading.Event()

    @contextlib.asynccontextmanager
    async def open_server(sock):
        async with await streams(sock, ssl=server_context()):
            yield
            await until(may_leave.is_set)

    async with serving(group.serve_per_loop, open_server) as server:
        with dial(server) as sock:
            draining = group.submit(server.drain)
            try:
                await until(lambda: server.statistics().accepted > server.statistics().connections)
                assert is_cut_off(sock)
            finally:
                may_leave.set()
        await draining


async def test_a_drain_lets_a_connection_that_the_library_has_go_over_to_tls(make_group):
    left = threading.Event()

    async def upgrade(reader, writer):
        writer.write(b"!")
        await writer.start_tls(server_context())
        await tell_loop(reader, writer)

    @contextlib.asynccontextmanager
    async def open_server(sock):
        server = await asyncio.start_server(upgrade, sock=sock)
        yield
        server.close()
        left.set()

    async with make_group(1) as group, serving(group.serve_per_loop, open_server) as server:
        with dial(server) as sock:
            assert read_exactly(sock, 1) == b"!"
            draining = group.submit(server.drain)
            await until(left.is_set)
            await group.run(anyio.wait_all_tasks_blocked)
            with client_context().wrap_socket(sock, server_hostname="127.0.0.1") as secure:
                assert ask(secure) == 0
        await draining


@linux_only
@pytest.mark.parametrize("open_server", [streams, by_itself])
async def test_a_drain_under_load_fails_no_client_that_has_connected(group, open_server):
    endings = collections.Counter()

    def load(server):
        seen = []
        while len(seen) < 50_000:
            try:
                sock = socket.create_connection(server.address, 0.3)
            except (ConnectionRefusedError, TimeoutError):
                if server_is_draining.is_set():
                    break
                continue
            with sock:
                sock.settimeout(BACKSTOP)
                try:
                    seen.append(ask(sock))
                except (OSError, ValueError) as error:
                    seen.append(type(error))
            is_loaded.release()
        return seen

    server_is_draining, is_loaded = threading.Event(), threading.Semaphore(0)
    async with serving(group.serve_per_loop, open_server) as server:
        with contextlib.ExitStack() as stack:
            results = [stack.enter_context(in_thread(load, server)) for _ in range(4)]
            assert all(is_loaded.acquire(timeout=BACKSTOP) for _ in range(100))
            server_is_draining.set()
            await server.drain()
    for [seen] in results:
        endings.update(seen)
    assert set(endings) <= {0, 1}


async def test_a_drains_timeout_aborts_connections_and_the_contexts_are_still_left(group):
    noted = Noted()
    with contextlib.ExitStack() as stack:
        async with anyio.create_task_group() as tasks:
            server = await tasks.start(group.serve_per_loop, noted)
            ask(sock := stack.enter_context(dial(server)))
            await server.drain(0)
            assert is_cut_off(sock)
    assert sorted(noted.left) == [0, 1]


async def test_a_shutdown_may_take_long_but_not_after_an_abort(make_group, logs):
    clock, cancelled = ManualClock(), threading.Event()

    @contextlib.asynccontextmanager
    async def open_server(sock):
        yield
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    async with make_group(1, clock=clock) as group, anyio.create_task_group() as tasks:
        server = await tasks.start(group.serve_per_loop, open_server)
        group.execute(server.drain, 100)
        await clock.advance(100.9)
        assert not cancelled.is_set()
        await clock.advance(0.2)
        assert cancelled.is_set()
    assert len(logs.take("cancelled a server's shutdown")) == 1


async def test_a_group_that_shuts_down_drains_it(group):
    noted = Noted()
    async with anyio.create_task_group() as tasks:
        server = await tasks.start(group.serve_per_loop, noted)
        with dial(server) as sock:
            index = ask(sock)
            group.shutdown_gracefully()
            await until(lambda: not any(each.is_serving() for each in noted.servers.values()))
            assert ask(sock) == index
    assert sorted(noted.left) == [0, 1]


async def test_a_groups_shutdown_timeout_ends_it(make_group):
    group, noted = make_group(), Noted()
    with contextlib.ExitStack() as stack:
        async with anyio.create_task_group() as tasks:
            server = await tasks.start(group.serve_per_loop, noted)
            ask(sock := stack.enter_context(dial(server)))
            group.shutdown_gracefully(0, 0.05)
        assert is_cut_off(sock)
    assert sorted(noted.left) == [0, 1]


async def test_cancelling_aborts_connections_and_leaves_the_contexts_in_good_order(group):
    noted = Noted()
    with contextlib.ExitStack() as stack:
        async with serving(group.serve_per_loop, noted) as server:
            ask(sock := stack.enter_context(dial(server)))
        assert is_cut_off(sock)
        assert is_refused(server)
    assert sorted(noted.left) == [0, 1]


# ---- Failures ----


async def test_a_failure_to_start_leaves_those_that_did_and_cancels_the_rest(make_group):
    noted, has_entered = Noted(), loopgroup.Event()

    @contextlib.asynccontextmanager
    async def open_server(sock):
        if here() == 1:
            await anyio.sleep_forever()
        if here() == 2:
            await has_entered.wait()
            raise KeyError("no such setting")
        async with noted(sock):
            has_entered.set()
            yield

    async with make_group(3) as group:
        with pytest.RaisesGroup(KeyError):
            await group.serve_per_loop(open_server)
    assert noted.left == [0]


@pytest.mark.parametrize("make_tasks", [anyio.create_task_group, asyncio.TaskGroup])
async def test_a_later_failure_on_one_loop_ends_them_all(group, make_tasks):
    noted, must_fail = Noted(), loopgroup.Event()

    async def fail():
        await must_fail.wait()
        raise KeyError("a background task")

    @contextlib.asynccontextmanager
    async def open_server(sock):
        async with noted(sock), make_tasks() as tasks:
            if here() == 1:
                is_anyios = hasattr(tasks, "start_soon")
                tasks.start_soon(fail) if is_anyios else tasks.create_task(fail())
            yield

    with contextlib.ExitStack() as stack:
        with pytest.raises(ExceptionGroup) as caught:
            async with anyio.create_task_group() as tasks:
                server = await tasks.start(group.serve_per_loop, open_server)
                socks = [stack.enter_context(dial(server)) for _ in range(2)]
                assert {ask(sock) for sock in socks} == {0, 1}
                must_fail.set()
        assert all(map(is_cut_off, socks))
    assert [type(leaf) for leaf in leaves(caught.value)] == [KeyError]
    assert noted.left == [0]


async def test_a_failure_in_leaving_is_raised(group):
    @contextlib.asynccontextmanager
    async def open_server(sock):
        yield
        if here() == 1:
            raise KeyError("the last save")

    with pytest.raises(ExceptionGroup) as caught:
        async with anyio.create_task_group() as tasks:
            await (await tasks.start(group.serve_per_loop, open_server)).drain()
    assert [type(leaf) for leaf in leaves(caught.value)] == [KeyError]


async def test_a_context_that_cancels_itself_ends_the_others(group):
    noted, scopes = Noted(), {}

    @contextlib.asynccontextmanager
    async def open_server(sock):
        async with noted(sock):
            with anyio.CancelScope() as scopes[here()]:
                yield

    async with anyio.create_task_group() as tasks:
        await tasks.start(group.serve_per_loop, open_server)
        await group.loops[1].run(scopes[1].cancel)
    assert sorted(noted.left) == [0, 1]


async def test_bad_arguments_are_explained(group):
    async def forgets_its_decorator(sock):
        yield

    async def gives_up(sock):
        raise asyncio.CancelledError

    for open_server in (forgets_its_decorator, lambda sock: anyio.sleep(0)):
        with pytest.raises(ExceptionGroup) as caught:
            await group.serve_per_loop(open_server)
        assert caught.group_contains(TypeError, match="asynccontextmanager", depth=1)
    with pytest.raises(ExceptionGroup) as caught:
        await group.serve_per_loop(gives_up)
    assert caught.group_contains(Exception, match="open_server was cancelled")
    with pytest.raises(TypeError, match="open_server must be a function"):
        await group.serve_per_loop(8080)
    with pytest.raises(ValueError, match="max_connections"):
        await group.serve_per_loop(streams, max_connections=0)
    with pytest.raises(ValueError, match="backlog"):
        await group.serve_per_loop(streams, backlog=-1)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="bind"):
        await group.serve_per_loop(streams, taken.getsockname()[1])
    await group.shutdown_gracefully()
    with pytest.raises(loopgroup.LoopClosedError):
        await group.serve_per_loop(streams)
