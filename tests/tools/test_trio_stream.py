import socket

import pytest
import trio
import trio.testing
import trio_websocket
from support import tcp_pair, until
from tool_support import BLOCK, dial, reset
from websockets.sync.client import connect

from loopgroup.codecs import LineDecoder


@pytest.mark.parametrize("place", ["host", "loop"])
def test_trios_own_checks_pass(make_group, place):
    async def make():
        return tuple([(await group.register(sock)).trio_stream() for sock in socket.socketpair()])

    async def make_clogged():
        streams = await make()
        for stream in streams:
            stream.channel.write_and_flush(BLOCK * 2)  # More than the kernel and a stream hold.
        return streams

    with make_group(1, library="trio") as group:
        check = (trio.testing.check_half_closeable_stream, make, make_clogged)
        trio.run(*check) if place == "host" else group.submit(*check).result()


def test_each_call_raises_trios_exception_after_a_reset(group):
    async def main():
        ours, theirs = tcp_pair()
        async with (await group.register(ours)).trio_stream() as stream:
            reset(theirs)
            for call in (stream.receive_some, stream.send_eof, lambda: stream.send_all(b"late")):
                with pytest.raises(trio.BrokenResourceError):
                    await call()

    trio.run(main)


def test_trio_websocket_runs_on_it_as_server_and_client(make_group):
    async def echo(stream):
        async with trio.open_nursery() as nursery:
            request = await trio_websocket.wrap_server_stream(nursery, stream.channel.trio_stream())
            async with await request.accept() as websocket:
                await websocket.send_message(await websocket.get_message())

    async def main():
        async with make_group(library="trio") as group, trio.open_nursery() as nursery:
            server = await nursery.start(group.serve_tcp, echo)
            with connect(f"ws://127.0.0.1:{server.port}", proxy=None) as theirs:
                theirs.send("hello")
                assert theirs.recv() == "hello"
            stream = (await group.connect_tcp("127.0.0.1", server.port)).channel.trio_stream()
            async with await trio_websocket.wrap_client_stream(nursery, stream, "a", "/") as ours:
                await ours.send_message(BLOCK[:500_000])
                assert await ours.get_message() == BLOCK[:500_000]
            await server.drain()

    trio.run(main)


def test_a_peers_fault_is_trios_exception_and_costs_only_its_connection(make_group):
    async def read(stream):
        stream.channel.pipeline.add_last(LineDecoder(4))
        await stream.send(b"!")
        try:
            await stream.channel.trio_stream().receive_some()
        except Exception as error:
            raised.append(type(error))
            raise

    async def main():
        async with make_group(library="trio") as group, trio.open_nursery() as nursery:
            server = await nursery.start(group.serve_tcp, read)
            with dial(server.port) as rude, dial(server.port) as wordy:
                assert rude.recv(1) == wordy.recv(1) == b"!"
                reset(rude)
                wordy.sendall(b"too long\n")
                await until(lambda: server.statistics().peer_errors == 2)
            await server.drain()

    raised = []
    trio.run(main)
    assert raised == [trio.BrokenResourceError] * 2
