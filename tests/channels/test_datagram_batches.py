"""Datagrams are read and answered in batches, which must not show."""

import asyncio
import contextlib
import socket
import sys
from types import SimpleNamespace

import anyio
import pytest
from support import BACKSTOP, block_until, parked

import loopgroup

BURST = [b"%d" % number for number in range(150)]


@pytest.fixture(params=["127.0.0.1", "::1"])
def bind(request):
    def bind():
        family = socket.AF_INET6 if ":" in request.param else socket.AF_INET
        sock = stack.enter_context(socket.socket(family, socket.SOCK_DGRAM))
        try:
            sock.bind((request.param, 0))
        except OSError:
            pytest.skip("no such loopback address")
        sock.settimeout(BACKSTOP)
        return sock

    with contextlib.ExitStack() as stack:
        yield bind


@pytest.fixture(params=["pipeline", "protocol"])
def serve(request, loop, bind):
    """Start a server that calls `react(end, data, address)`, and return its address."""

    class Handler(loopgroup.ChannelHandler):
        def channel_read(self, ctx, message):
            as_transport = SimpleNamespace(
                sendto=lambda *datagram: ctx.write_and_flush(datagram),
                pause_reading=lambda: setattr(ctx.channel, "auto_read", False),
                resume_reading=lambda: setattr(ctx.channel, "auto_read", True),
                close=ctx.close,
                abort=ctx.channel.abort,
            )
            self.react(as_transport, *message)

    class Protocol(asyncio.DatagramProtocol):
        def connection_made(self, transport):
            self.transport = transport

        def datagram_received(self, data, address):
            self.react(self.transport, data, address)

    async def start(react):
        sock, end = bind(), Handler() if request.param == "pipeline" else Protocol()
        end.react = react
        if request.param == "pipeline":
            await loop.register(sock, lambda channel: channel.pipeline.add_last(end))
        else:
            aio = asyncio.get_running_loop()
            transport, _ = await aio.create_datagram_endpoint(lambda: end, sock=sock)
            transports.append(transport)
        return sock.getsockname()

    transports = []
    yield lambda react: loop.submit(start, react).result(BACKSTOP)
    for transport in transports:
        loop.submit(transport.close).result(BACKSTOP)
    loop.shutdown_gracefully().result(BACKSTOP)


def burst(loop, peer, address, datagrams=BURST):
    with parked(loop):
        for datagram in datagrams:
            peer.sendto(datagram, address)


def echo(end, data, address):
    end.sendto(data, address)


def test_each_peer_gets_its_own_answers_in_order(loop, serve, bind, request):
    address, peers = serve(echo), [bind(), bind()]
    datagrams = [b"", bytes(60_000), *BURST[:40]]
    expected = datagrams.copy()
    if request.node.callspec.params["serve"] == "protocol" and sys.version_info < (3, 13):
        expected[0] = None  # As on the stock loop, which does not send an empty one.
    with parked(loop):
        for index, datagram in enumerate(datagrams):
            peers[index % 2].sendto(datagram, address)
    for index, datagram in enumerate(expected):
        assert datagram is None or peers[index % 2].recv(65536) == datagram


def test_a_batch_gives_the_addresses_that_a_lone_datagram_would(loop, serve, bind):
    seen, peer = [], bind()
    burst(loop, peer, serve(lambda end, data, address: seen.append(address)), BURST[:5])
    block_until(lambda: len(seen) == 5)
    assert set(seen) in ({peer.getsockname()}, {peer.getsockname()[:2]})


def test_a_pause_inside_a_batch_holds_the_rest(loop, serve, bind):
    def pause_once(end, data, address):
        seen.append(data)
        if data == b"2":
            ends.append(end)
            end.pause_reading()

    seen, ends = [], []
    burst(loop, bind(), serve(pause_once), BURST[:10])
    block_until(lambda: ends)
    for _ in range(3):
        assert loop.submit(list, seen).result(BACKSTOP) == BURST[:3]
    loop.execute(ends[0].resume_reading)
    block_until(lambda: seen == BURST[:10])


@pytest.mark.parametrize("ending", ["close", "abort"])
def test_answers_go_before_an_end_inside_their_batch(loop, serve, bind, ending):
    def answer_then_end(end, data, address):
        seen.append(data)
        end.sendto(data, address)
        if data == b"2":
            getattr(end, ending)()

    seen, peer = [], bind()
    burst(loop, peer, serve(answer_then_end), BURST[:10])
    assert [peer.recv(9) for _ in range(3)] == BURST[:3]
    assert loop.submit(list, seen).result(BACKSTOP) == BURST[:3]


def test_an_answer_that_a_batch_cannot_take_keeps_its_place(loop, serve, bind, logs):
    def answer(end, data, address):
        if data == b"1":
            end.sendto(bytes(70_000), address)  # Too large for UDP.
        if data == b"3" and "." in address[0]:
            address = "127.1", address[1]  # Only the resolver knows this spelling.
        end.sendto(bytearray(data) if data == b"5" else data, address)

    peer = bind()
    burst(loop, peer, serve(answer), BURST[:10])
    assert [peer.recv(9) for _ in range(10)] == BURST[:10]
    assert len(logs.take("dropped a datagram")) <= 1


def test_anyios_socket_keeps_up_with_a_burst_as_on_the_stock_loop(selector, bind):
    async def main():
        async with await anyio.create_udp_socket(peer.family, local_host=host) as udp:
            for datagram in BURST:  # More than the hundred that anyio would keep.
                peer.sendto(datagram, udp.extra(anyio.abc.SocketAttribute.local_address))
            with anyio.fail_after(BACKSTOP):
                for datagram in BURST:
                    assert (await udp.receive())[0] == datagram

    peer = bind()
    host = peer.getsockname()[0]
    options = {"loop_factory": lambda: loopgroup.new_event_loop(selector=selector)}
    anyio.run(main, backend_options=options)


def test_a_channel_can_be_detached_inside_a_batch(loop, bind):
    class PauseAtOnce(loopgroup.ChannelHandler):
        def channel_read(self, ctx, message):
            ctx.channel.auto_read = False

    sock = bind()
    pause = lambda channel: channel.pipeline.add_last(PauseAtOnce())  # noqa: E731
    channel = loop.submit(loop.register, sock, pause).result(BACKSTOP)
    burst(loop, bind(), sock.getsockname(), BURST[:5])
    block_until(lambda: not loop.submit(getattr, channel, "auto_read").result(BACKSTOP))
    assert loop.submit(channel.detach).result(BACKSTOP) == (sock, b"")
