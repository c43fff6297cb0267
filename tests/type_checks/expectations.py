"""What a type checker must infer, and refuse. Both report an `ignore` that was not needed."""

import asyncio
import socket
import ssl
from typing import assert_type

import trio
from anyio.abc import SocketAttribute

import loopgroup
from loopgroup import ByteStream, Channel, EventLoopGroup, MessageStream
from loopgroup.codecs import LineDecoder


async def fetch(number: int) -> str:
    return ""


def compute(number: int) -> str:
    return ""


async def wants_bytes(stream: ByteStream) -> None: ...
async def wants_messages(stream: MessageStream) -> None: ...
async def wants_lines(lines: MessageStream[str]) -> None:
    assert_type(await lines.receive(), str)
    await lines.send(b"bytes")  # type: ignore


async def wants_either(stream: ByteStream | MessageStream) -> None: ...
async def wants_int(number: int) -> None: ...


async def jobs(group: EventLoopGroup, tasks: loopgroup.TaskGroup) -> None:
    assert_type(await group.run(fetch, 1), str)
    assert_type(await group.submit(compute, 1), str)
    assert_type(next(group.map(fetch, [1])), str)
    await group.run(fetch, "one")  # type: ignore
    tasks.start_soon(fetch, "one")  # type: ignore
    async with group.as_completed(fetch, [1]) as fetched, group.as_completed(compute, [1]) as made:
        assert_type(await anext(fetched), str)
        assert_type(await anext(made), str)
    group.as_completed(fetch, ["one"])  # type: ignore


async def connecting(group: EventLoopGroup, server: loopgroup.Server, either: bool) -> None:
    stream = await group.connect_tcp("127.0.0.1", server.port)
    assert_type(stream, ByteStream)
    assert_type(stream.channel, Channel)
    await stream.send_all(b"trio's name")  # type: ignore
    await stream.send("text")  # type: ignore
    assert_type(await group.connect_tcp("a.test", 1, messages=True, tls=True), MessageStream)
    assert_type(await group.connect_tcp("a.test", 1, messages=either), ByteStream | MessageStream)
    assert_type(await group.connect_unix("path"), ByteStream)
    assert_type(await group.connect_unix("path", messages=True), MessageStream)
    await group.connect_tcp("a.test", 1, server_name="a.test")  # type: ignore
    await group.connect_tcp("a.test", 1, socket_options=[socket.SO_KEEPALIVE])  # type: ignore
    assert_type(await group.register(socket.socket()), Channel)


async def serving(group: EventLoopGroup, context: ssl.SSLContext, either: bool) -> None:
    await group.serve_tcp(wants_bytes, 80, tls=context)
    await group.serve_tcp(wants_bytes, tls={"a.test": context, None: context}, proxy_protocol=True)
    await group.serve_tcp(wants_bytes, tls=dict.fromkeys(["a.test"], context))
    await group.serve_tcp(wants_bytes, tls={"a.test": "a.pem"})  # type: ignore
    await group.serve_tcp(wants_messages, messages=True)
    await group.serve_tcp(wants_lines, messages=True)
    await group.serve_tcp(wants_either, messages=either)
    await group.serve_tcp(initializer=lambda channel: channel.flush())
    await group.serve_tcp(initializer=compute)  # type: ignore
    await group.serve_tcp(wants_int)  # type: ignore
    await group.serve_tcp(wants_messages)  # type: ignore
    await group.serve_tcp(wants_bytes, messages=True)  # type: ignore
    await group.serve_tcp(wants_bytes, messages=either)  # type: ignore
    await group.serve_unix(wants_bytes, "path", mode=0o600)
    await group.serve_unix(wants_bytes, "path", messages=True)  # type: ignore
    await group.serve_socket(wants_messages, socket.socket(), messages=True)
    await group.serve_socket(wants_messages, socket.socket())  # type: ignore
    await group.serve_per_loop(lambda sock: asyncio.start_server(print, sock=sock))
    await group.serve_per_loop(lambda sock: sock.fileno())  # type: ignore


def channels(channel: Channel) -> trio.abc.HalfCloseableStream:
    assert_type(channel.pipeline.get(LineDecoder), LineDecoder | None)
    assert_type(channel.pipeline.get("name"), loopgroup.ChannelHandler | None)
    assert_type(channel.pipeline.remove(LineDecoder), LineDecoder)
    channel.pipeline.get(int)  # type: ignore
    assert_type(channel.extra(SocketAttribute.remote_port, None), int | None)
    return channel.trio_stream()


async def tools(group: EventLoopGroup, stream: ByteStream, messages: MessageStream) -> None:
    async def connect() -> ByteStream:
        return stream

    assert_type(await loopgroup.relay(stream, stream), tuple[int, int])
    await loopgroup.relay(stream, messages)  # type: ignore
    async with group.open_pool(connect) as pool, pool.acquire() as connection:
        assert_type(connection, ByteStream)
    group.open_pool(connect, check=fetch)  # type: ignore
