"""Two threads call whatever a loop is using at that moment, in a seeded order.

Run as `racing_threads.py SUBJECT SELECTOR [SECONDS]`, it prints how many calls they made. It fails
if a public name was never called, a call raises what it should not, or a loop logs an error.
"""

import asyncio
import contextlib
import functools
import inspect
import io
import itertools
import logging
import random
import socket
import ssl
import sys
import threading
import time

import anyio
import trustme
from anyio.abc import SocketAttribute
from anyio.streams.tls import TLSAttribute

import loopgroup

REFUSALS = (
    *(anyio.BrokenResourceError, anyio.BusyResourceError, anyio.ClosedResourceError),
    *(anyio.EndOfStream, loopgroup.PeerError, NotImplementedError, OSError, RuntimeError),
)
ENDINGS = {"abort", "aclose", "close", "detach", "send_eof", "shutdown_output", "start_tls"}
ENDINGS |= {"write_eof"}  # These are called less often, to leave the others something to do.
EXTRA_INFO = ["socket", "peername", "sockname", "ssl_object", "peercert", "cipher", "pipe"]

authority = trustme.CA()
server_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
authority.issue_cert("localhost").configure_cert(server_tls)
client_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
authority.configure_trust(client_tls)


class Race:
    def __init__(self, group, seconds):
        self.group = group
        self.end = time.monotonic() + seconds
        self.targets = []  # Replaced by the loop. Each is an object and the type that it promises.
        self.called = set()
        self.offered = set()
        self.failures = []

    def is_on(self):
        overtime = time.monotonic() - self.end
        return overtime < 0 or (overtime < 20 and not self.offered <= self.called)

    def offer(self, *targets):
        self.offered |= {(kind, name) for _, kind in targets for name in public_names(kind)}
        self.targets = targets

    def arguments(self, name, chance):
        return {
            "call_later": (0, int),
            "extra": (chance.choice([SocketAttribute.family, TLSAttribute.server_side]), None),
            "fire_channel_read": (b"x",),
            "fire_exception_caught": (loopgroup.PeerError(),),
            "fire_user_event": ([],),
            "get_extra_info": (chance.choice(EXTRA_INFO),),
            "move_to": (chance.choice(self.group.loops),),
            "send": (b"x",),
            "send_file": (io.BytesIO(b"x"),),
            "sendto": (b"x",),
            "set_protocol": (Deaf(),),
            "set_water_marks": (1, 2),
            "start_tls": (server_tls,),
            "write": (bytearray(10),),
            "write_and_flush": (bytearray(10),),
            "writelines": ([b"x", b"y"],),
        }.get(name, ())

    async def meddle(self, seed):
        chance, count = random.Random(seed), 0
        while self.is_on():
            for target, kind in self.targets:
                name = chance.choice(public_names(kind))
                if name not in ENDINGS or chance.random() < 0.1:
                    await self.call(target, name, chance)
                    self.called.add((kind, name))
                    count += 1
        return count

    async def call(self, target, name, chance):
        try:
            if callable(found := getattr(target, name)):
                options = {"server_side": True} if name == "start_tls" else {}
                found = found(*self.arguments(name, chance), **options)
            if inspect.iscoroutine(found):
                with anyio.move_on_after(0.001):
                    found = await found
                    if name == "detach":
                        found[0].close()
            repr(found)
        except REFUSALS:
            pass
        except Exception as error:
            # The repr() of asyncio's own datagram transport can trip over its closing.
            if name != "__repr__" or not hasattr(target, "sendto"):
                self.failures.append(f"{type(target)}.{name}: {error!r}")


@functools.cache
def public_names(kind):
    names = [name for name in dir(kind) if not name.startswith("_")]
    return [*(name for name in names if name != "from_socket"), "__repr__"]


async def handles(race):
    def offer_next(timers, index):
        race.targets = [(timers[index], asyncio.TimerHandle), (soon, asyncio.Handle)]

    loop = asyncio.get_running_loop()
    race.offer(
        (loop.call_soon(int), asyncio.Handle), (loop.call_later(0, int), asyncio.TimerHandle)
    )
    while race.is_on():
        timers, now = [], loop.time()
        for index in range(200):
            soon = loop.call_soon_threadsafe(len, [index])
            loop.call_at(now, offer_next, timers, index)
            timers.append(loop.call_at(now, functools.partial(max), [index], [index]))
            if index % 2:
                loop.call_at(now, timers[-1].cancel)
        await asyncio.sleep(0)
        await asyncio.sleep(0)


class Deaf(asyncio.Protocol, asyncio.DatagramProtocol):
    pass


def unless_refused(loop, context):
    """A call that was handed over has no caller left to raise in."""
    if not isinstance(context.get("exception"), REFUSALS):
        loop.default_exception_handler(context)


async def transports(race):
    loop, upgrades = asyncio.get_running_loop(), itertools.cycle([False, True])
    loop.set_exception_handler(unless_refused)
    while race.is_on():
        ours, theirs = socket.socketpair()
        stream, _ = await loop.create_connection(Deaf, sock=ours)
        peer, _ = await loop.create_connection(Deaf, sock=theirs)
        sink, _ = await loop.create_datagram_endpoint(Deaf, ("127.0.0.1", 0))
        address = sink.get_extra_info("sockname")
        udp, _ = await loop.create_datagram_endpoint(Deaf, remote_addr=address)
        race.offer((stream, asyncio.Transport), (udp, asyncio.DatagramTransport))
        if next(upgrades):
            await asyncio.gather(
                loop.start_tls(stream, Deaf(), client_tls, server_hostname="localhost"),
                loop.start_tls(peer, Deaf(), server_tls, server_side=True),
                return_exceptions=True,
            )
        for _ in range(10):
            with contextlib.suppress(RuntimeError):  # After write_eof().
                stream.write(b"x")
            peer.write(b"x")
            stream.set_protocol(Deaf())
            await asyncio.sleep(0)
        for transport in (stream, peer, udp, sink):
            transport.abort()


class Quiet(loopgroup.ChannelHandler):
    def join(self, channel):
        channel.pipeline.add_last(self)

    def handler_added(self, ctx):
        self.ctx = ctx

    def channel_read(self, ctx, message):
        ctx.fire_channel_read(message)

    def exception_caught(self, ctx, exception):
        pass


async def channels(race):
    while race.is_on():
        ours, theirs = socket.socketpair()
        handler = Quiet()
        channel = await race.group.register(ours, handler.join)
        race.offer(
            (channel, loopgroup.Channel),
            (channel.stream(), loopgroup.ByteStream),
            (handler.ctx, loopgroup.HandlerContext),
        )
        with theirs, contextlib.suppress(OSError):
            for _ in range(5):
                theirs.send(b"x")
                await asyncio.sleep(0.001)
        await channel.close(0)


def main(subject, selector, seconds="1.5"):
    errors = logging.StreamHandler()
    errors.setLevel(logging.ERROR)
    logging.basicConfig(handlers=[errors])
    sys.setswitchinterval(1e-4)
    with loopgroup.EventLoopGroup(2, selector=selector, wrong_thread="warn") as group:
        race, counts = Race(group, float(seconds)), []
        threads = [
            threading.Thread(target=lambda seed=seed: counts.append(anyio.run(race.meddle, seed)))
            for seed in (1, 2)
        ]
        running = group.loops[0].submit(globals()[subject], race)
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        running.result()
    assert not race.failures, race.failures[:5]
    assert race.offered <= race.called, race.offered - race.called
    print(sum(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
