import contextlib
import socket
import threading

import pytest
from anyio.abc import SocketAttribute
from support import echo, serving

import loopgroup

pytestmark = pytest.mark.anyio


@pytest.fixture
def directory(monkeypatch):
    """Makes the name service.test stand for the loopback ports put in `ports`."""
    ports, askers = [], []
    real = socket.getaddrinfo

    def getaddrinfo(host, port, family=0, type=0, proto=0, flags=0):
        if host != "service.test" or flags & socket.AI_NUMERICHOST:
            return real(host, port, family, type, proto, flags | socket.AI_NUMERICHOST)
        askers.append(threading.get_ident())
        return [(socket.AF_INET, type, 0, "", ("127.0.0.1", port)) for port in ports]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return ports, askers


@contextlib.contextmanager
def refusing():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield sock.getsockname()[1]


@contextlib.contextmanager
def unanswering():
    """With its backlog full, a listener ignores further attempts."""
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        yield listener.getsockname()[1]


async def test_addresses_are_resolved_off_the_loop_and_raced(group, loop, directory):
    ports, askers = directory
    async with serving(group.serve_tcp, echo) as server:
        with refusing() as closed, unanswering() as stuck:
            ports += [closed, stuck, server.port]
            async with await group.connect_tcp("service.test", 1, loop=loop) as stream:
                assert stream.extra(SocketAttribute.remote_port) == server.port
    assert askers and await loop.run(threading.get_ident) not in askers


async def test_a_refusal_names_every_address(group, directory):
    with refusing() as one, refusing() as two:
        directory[0].extend([one, two])
        with pytest.raises(ConnectionRefusedError, match=f"{one}.*{two}"):
            await group.connect_tcp("service.test", 1)


async def test_connecting_from_a_loop_stays_on_it(group):
    async def connect():
        async with await group.connect_tcp("127.0.0.1", server.port) as stream:
            return stream.channel.loop is loopgroup.current_loop()

    async with serving(group.serve_tcp, echo) as server:
        assert [await loop.run(connect) for loop in group.loops * 2] == [True] * 4
