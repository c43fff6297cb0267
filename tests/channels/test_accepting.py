"""What a new connection is given, and what one that ended leaves behind."""

import asyncio
import contextlib
import gc
import os
import socket
import weakref

import pytest
from channel_support import dial, reset
from support import BACKSTOP, serving, until

pytestmark = pytest.mark.anyio


def facts_of(sock, local, remote):
    return {
        "addresses": (local, remote),
        "kind": (sock.family, sock.type, sock.gettimeout()),
        "blocks": os.get_blocking(sock.fileno()),
        "is_inherited": os.get_inheritable(sock.fileno()),
        "delays": not sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY),
    }


def facts_for(client):
    return {
        "addresses": (client.getpeername(), client.getsockname()),
        "kind": (client.family, socket.SOCK_STREAM, 0),
        "blocks": False,
        "is_inherited": False,
        "delays": False,
    }


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


async def test_each_has_its_own_addresses_as_listeners_and_peers_take_turns(make_group):
    seen = []

    class Noting(asyncio.Protocol):
        def connection_made(self, transport):
            seen.append(
                facts_of(*map(transport.get_extra_info, ["socket", "sockname", "peername"]))
            )

    async with make_group(1) as group, contextlib.AsyncExitStack() as stack:
        servers = {
            host: await stack.enter_async_context(
                serving(group.serve_tcp, host=host, port=0, protocol_factory=Noting)
            )
            for host in ["127.0.0.1", *(["::1"] if has_ipv6() else [])]
        }
        routes = [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("127.0.0.1", "127.0.0.2")]
        for host, source in [route for route in routes for _ in range(2)] + routes:
            if host in servers:
                address = (host, servers[host].port)
                with socket.create_connection(address, BACKSTOP, (source, 0)) as client:
                    await until(lambda: seen)
                    assert seen.pop() == facts_for(client)


@pytest.mark.parametrize("library", ["asyncio", "trio"])
async def test_a_reset_frees_a_handlers_variables_without_the_collector(make_group, library):
    class Session:
        pass

    async def handler(stream):
        session = Session()
        sessions.append(weakref.ref(session))
        await stream.receive()

    sessions = []
    gc.disable()
    try:
        async with (
            make_group(1, library=library) as group,
            serving(group.serve_tcp, handler, port=0) as server,
        ):
            with dial(server) as client:
                await until(lambda: sessions)
                reset(client)
            await until(lambda: sessions[0]() is None)
    finally:
        gc.enable()
