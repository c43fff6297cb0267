import socket
import ssl

import pytest
from support import echo, serving

import loopgroup
from loopgroup import codecs, handlers

pytestmark = pytest.mark.anyio


async def test_register_refuses_what_it_cannot_own(group, ours):
    closed = socket.socket()
    closed.close()
    with pytest.raises(ValueError, match="closed"):
        await group.register(closed)
    with pytest.raises(TypeError, match="socket"):
        await group.register(3)
    with pytest.raises(TypeError, match="plain function"):
        await group.register(ours, echo)
    with socket.create_server(("127.0.0.1", 0)) as s, pytest.raises(ValueError, match="serve_"):
        await group.register(s)
    await group.register(ours)
    with pytest.raises(ValueError, match="already registered"):
        await group.register(ours)


async def test_a_failing_initializer_reaches_the_caller_and_closes_the_socket(group, ours):
    with pytest.raises(ZeroDivisionError):
        await group.register(ours, lambda channel: 1 / 0)
    assert ours.fileno() == -1


async def test_services_refuse_bad_options_at_the_call(group):
    for error, options in [
        (ValueError, {"handler": None}),
        (ValueError, {"protocol_factory": object}),
        (ValueError, {"port": 65536}),
        (TypeError, {"port": "80"}),
        (ValueError, {"max_connections": 0}),
        (ValueError, {"handshake_timeout": float("nan")}),
        (ValueError, {"tls": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}),
        (TypeError, {"tls": True}),
        (TypeError, {"on_error": echo}),
        (TypeError, {"acceptor": group.loops[0]}),
    ]:
        with pytest.raises(error):
            await group.serve_tcp(**{"handler": echo, **options})
    async with serving(group.serve_tcp, echo) as server:
        with pytest.raises(OSError, match="choose another"):
            await group.serve_tcp(echo, server.port)
        for error, options in [
            (TypeError, {"loop": 0}),
            (ValueError, {"server_hostname": "localhost"}),
            (ValueError, {"tls": ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)}),
            (ValueError, {"tls": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "server_hostname": ""}),
        ]:
            with pytest.raises(error):
                await group.connect_tcp("127.0.0.1", server.port, **options)
        assert server.statistics().accepted == 0


async def test_what_belongs_to_the_loop_is_refused_elsewhere(loop, ours):
    channel = await loop.register(ours)
    pipeline = await loop.run(lambda: channel.pipeline)
    for call in [
        lambda: channel.pipeline,
        lambda: channel.auto_read,
        lambda: setattr(channel, "allow_half_closure", True),
        channel.read,
        lambda: channel.set_water_marks(1, 2),
        lambda: pipeline.add_last(loopgroup.ChannelHandler()),
    ]:
        with pytest.raises(loopgroup.WrongThreadError, match=r"loop\.run"):
            call()
    with pytest.raises(ValueError, match="low <= high"):
        await loop.run(channel.set_water_marks, 2, 1)
    with pytest.raises(loopgroup.DeadlockError):
        await loop.run(channel.close_future.result)
    with pytest.raises(TypeError, match="EventLoop"):
        await channel.move_to(1)
    with pytest.raises(TypeError, match="encode"):
        await channel.stream().send("text")
    with pytest.raises(ValueError, match="max_bytes"):
        await channel.stream().receive(0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: codecs.LineDecoder(0),
        lambda: codecs.DelimiterDecoder(b"", 1),
        lambda: codecs.FixedLengthDecoder(0),
        lambda: codecs.LengthFieldDecoder(3),
        lambda: codecs.LengthFieldDecoder(99, width=5),
        lambda: codecs.LengthFieldEncoder(byteorder="middle"),
        lambda: handlers.IdleStateHandler(read=-1),
        lambda: loopgroup.ChannelGroup(slow="wait"),
    ],
)
def test_handlers_refuse_bad_settings(make):
    with pytest.raises(ValueError):
        make()
