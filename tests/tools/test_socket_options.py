import socket
import struct
from socket import IPPROTO_TCP, SOL_SOCKET

import pytest
from anyio.abc import SocketAttribute
from anyio.streams.tls import TLSAttribute
from support import echo, serving, until
from tool_support import client_context, dial, read_to_eof, server_context

import loopgroup

pytestmark = pytest.mark.anyio

LINGER = struct.pack("ii", 1, 7)
OPTIONS = [
    (SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (IPPROTO_TCP, socket.TCP_NODELAY, 0),  # Against our default.
    (IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
    (SOL_SOCKET, socket.SO_LINGER, LINGER),
]


def options_of(channel):
    sock = channel.extra(SocketAttribute.raw_socket)
    return [
        (level, option, sock.getsockopt(level, option, *([len(LINGER)] if value is LINGER else [])))
        for level, option, value in OPTIONS
    ]


async def test_options_are_set_on_both_ends_before_their_initializers(group):
    seen = []
    options = {"socket_options": OPTIONS, "initializer": lambda c: seen.append(options_of(c))}
    async with (
        serving(group.serve_tcp, echo, **options) as server,
        await group.connect_tcp("127.0.0.1", server.port, **options),
    ):
        await until(lambda: len(seen) == 2)
    assert seen == [OPTIONS, OPTIONS]


async def test_unix_and_udp_sockets_take_options_too(group, tmp_path):
    def note(channel):
        sock = channel.extra(SocketAttribute.raw_socket)
        seen.append(sock.getsockopt(SOL_SOCKET, socket.SO_SNDBUF))

    seen = []
    options = {"socket_options": [(SOL_SOCKET, socket.SO_SNDBUF, 12_000)], "initializer": note}
    async with (
        serving(group.serve_unix, echo, tmp_path / "s", **options),
        await group.connect_unix(tmp_path / "s", **options),
        await group.open_udp(**options),
    ):
        await until(lambda: len(seen) == 3)
    assert set(seen) in ({12_000}, {24_000})  # Linux doubles it.


async def test_an_option_that_only_a_listener_takes_spoils_no_connection(group):
    options = [(IPPROTO_TCP, socket.TCP_FASTOPEN, 5)]
    async with serving(group.serve_tcp, echo, socket_options=options) as server:
        with dial(server.port) as sock:
            sock.sendall(b"x")
            assert sock.recv(1) == b"x"


async def test_a_bad_option_is_refused_at_the_call(group):
    async with serving(group.serve_tcp, echo) as server:
        for error, options in [(TypeError, OPTIONS[0]), (OSError, [(SOL_SOCKET, 9999, 1)])]:
            with pytest.raises(error, match="socket_options"):
                await group.serve_tcp(echo, socket_options=options)
            with pytest.raises(error, match="socket_options"):
                await group.connect_tcp("127.0.0.1", server.port, socket_options=options)
        assert server.statistics().accepted == 0


async def test_extra_leaves_a_pipeline_to_close_at_the_peers_eof(group):
    def initializer(channel):
        channel.extra(SocketAttribute.raw_socket).setsockopt(SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        channel.pipeline.add_last(loopgroup.ChannelHandler())

    async with serving(group.serve_tcp, initializer=initializer) as server:
        with dial(server.port) as sock:
            sock.shutdown(socket.SHUT_WR)
            assert read_to_eof(sock) == b""


async def test_extra_has_tls_attributes_only_under_tls(group):
    for tls, version in [(None, "none"), (server_context("127.0.0.1"), "TLSv1.3")]:
        async with (
            serving(group.serve_tcp, echo, tls=tls) as server,
            await group.connect_tcp("127.0.0.1", server.port, tls=tls and client_context()) as s,
        ):
            assert s.channel.extra(TLSAttribute.tls_version, "none") == version
            assert s.channel.extra(SocketAttribute.remote_port) == server.port
