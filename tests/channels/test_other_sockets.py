"""Datagrams, and sockets that are not what most are."""

import errno
import os
import socket

import pytest
from support import parked

pytestmark = pytest.mark.anyio


async def test_a_datagram_from_another_thread_is_copied_when_it_is_sent(group, loop):
    async with await group.open_udp(loop=loop) as udp:
        buffer, address = bytearray(b"first"), udp.channel.local_address
        with parked(loop):
            await udp.send((buffer, address))
            udp.channel.write_and_flush((memoryview(buffer), address))
            buffer[:] = b"wrong"
        assert [await udp.receive() for _ in range(2)] == [(b"first", address)] * 2


async def test_an_ipv6_datagram_comes_with_a_pair(group):
    try:
        udp = await group.open_udp(host="::1")
    except OSError:
        pytest.skip("no IPv6 loopback")
    async with udp:
        port = udp.channel.local_address[1]
        await udp.sendto(b"six", "::1", port)
        assert await udp.receive() == (b"six", ("::1", port))


async def test_a_large_unix_datagram_is_whole(loop):
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    with theirs:
        async with (await loop.register(ours)).messages() as datagrams:
            for payload in (os.urandom(100_000), b""):
                theirs.send(payload)
                assert (await datagrams.receive())[0] == payload


@pytest.mark.parametrize("code", [errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.EMSGSIZE])
async def test_news_of_an_earlier_datagram_costs_no_other(make_group, code):
    class Unlucky(socket.socket):
        def tell_once(self, call):
            if call not in told:
                told.add(call)
                raise OSError(code, os.strerror(code))

        def recvfrom(self, size):
            self.tell_once("recvfrom")
            return super().recvfrom(size)

        def sendto(self, *args):
            self.tell_once("sendto")
            return super().sendto(*args)

    told, sock = set(), Unlucky(type=socket.SOCK_DGRAM)
    sock.bind(("127.0.0.1", 0))
    async with make_group(selector="portable") as group:  # Which calls the socket's methods.
        datagrams = (await group.register(sock)).messages()
        await datagrams.send((b"next", sock.getsockname()))
        assert (await datagrams.receive())[0] == b"next"
    assert len(told) == 2


async def test_a_socket_of_sequenced_packets_is_refused(loop):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs, pytest.raises(ValueError, match="stream or datagram"):
        await loop.register(ours)


async def test_register_works_where_the_system_does_not_say_who_listens(loop, pair):
    class AsOnMacOs(socket.socket):
        def getsockopt(self, level, option, *args):
            if option == socket.SO_ACCEPTCONN:
                raise OSError(errno.ENOPROTOOPT, "Protocol not available")
            return super().getsockopt(level, option, *args)

    async with (await loop.register(AsOnMacOs(fileno=pair[0].detach()))).stream() as stream:
        pair[1].sendall(b"x")
        assert await stream.receive() == b"x"
