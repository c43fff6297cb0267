"""Each channel's handlers run in a contextvars.Context of its own."""

import contextvars
import socket

import pytest
from channel_support import adding, dial, settle
from support import serving, until

import loopgroup

pytestmark = pytest.mark.anyio

user = contextvars.ContextVar("user", default="nobody")


class Login(loopgroup.ChannelHandler):
    def channel_read(self, ctx, data):
        if data != b"?":
            user.set(data.decode())
        ctx.write_and_flush(user.get().encode())


def ask(sock, question):
    sock.sendall(question)
    return sock.recv(99)


async def test_a_served_channel_starts_from_the_services_context_and_keeps_its_own(make_group):
    token = user.set("service")
    async with serving(make_group(1).serve_tcp, initializer=adding(Login())) as server:
        user.reset(token)
        with dial(server) as first, dial(server) as second:
            assert ask(first, b"ann") == b"ann"
            assert (ask(second, b"?"), ask(first, b"?")) == (b"service", b"ann")


async def test_every_event_sees_it_whoever_causes_the_event(group, ours, theirs):
    class Noting(loopgroup.ChannelHandler):
        def handler_added(self, ctx):
            seen["initializer"] = user.get()
            user.set("channel")
            ctx.call_later(0, lambda: seen.update(timer=user.get()))

    def noting(name):
        def note(self, ctx, *args):
            seen[name] = user.get()
            getattr(loopgroup.ChannelHandler, name)(self, ctx, *args)

        return note

    async def send():
        user.set("sender")
        await channel.stream().send(b"x")
        return user.get()

    seen = {}
    events = ["channel_read", "write", "flush", "close", "channel_registered", "handler_removed"]
    for event in events:
        setattr(Noting, event, noting(event))
    token = user.set("caller")
    channel = await group.loops[0].register(ours, adding(Noting()))
    user.reset(token)
    await channel.move_to(group.loops[1])
    theirs.sendall(b"x")
    assert await group.loops[1].run(send) == "sender"
    await until(lambda: {"timer", "channel_read"} <= seen.keys())
    await channel.close()
    assert seen == {"initializer": "caller", **dict.fromkeys([*events, "timer"], "channel")}


async def test_handlers_of_two_channels_may_call_each_other(loop):
    class Bounce(loopgroup.ChannelHandler):
        def write(self, ctx, hops):
            seen.append(user.get())
            if hops:
                channels[hops % 2].write(hops - 1)

    def naming(name):
        return lambda channel: (user.set(name), channel.pipeline.add_last(Bounce()))

    seen, socks = [], socket.socketpair()
    channels = [await loop.register(sock, naming(n)) for sock, n in zip(socks, "ab", strict=True)]
    channels[0].write(3)
    settle(loop)
    assert seen == ["a", "b", "a", "b"]


async def test_a_stream_handler_sees_what_the_initializer_set(group):
    async def tell(stream):
        await stream.send(user.get().encode())

    async with serving(group.serve_tcp, tell, initializer=lambda _: user.set("ann")) as server:
        with dial(server) as sock:
            assert sock.recv(9) == b"ann"
