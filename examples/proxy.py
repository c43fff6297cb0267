"""A TCP and TLS proxy under trio. SIGTERM or Ctrl-C drains it.

python examples/proxy.py 127.0.0.1:8000 --port 8443 --cert key-and-chain.pem
"""

import argparse
import functools
import signal
import ssl
import sys

import anyio
import trio

import loopgroup
from loopgroup.handlers import Idle, IdleStateHandler

FAILURES = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)


class ResetWhenIdle(loopgroup.ChannelHandler):
    def user_event(self, ctx, event):
        if isinstance(event, Idle):
            ctx.channel.abort(reset=True)


async def pump(source, sink):
    # send() waits while the sink is full, and an unread source stops reading its socket.
    async for chunk in source:
        await sink.send(chunk)
    await sink.send_eof()  # The other direction goes on.


async def main(options):
    host, _, port = options.target.rpartition(":")
    server_tls = target_tls = None
    if options.cert:
        server_tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        server_tls.load_cert_chain(options.cert)
    if options.target_tls or options.target_ca:
        target_tls = ssl.create_default_context(cafile=options.target_ca)

    def close_when_idle(channel):
        channel.pipeline.add_last(IdleStateHandler(both=options.idle), ResetWhenIdle())

    async def relay(client):
        ends = [client]
        try:
            with anyio.fail_after(options.idle):  # The target joins this loop.
                target = await group.connect_tcp(
                    host.strip("[]"), int(port), tls=target_tls, initializer=close_when_idle
                )
            ends.append(target)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(pump, client, target)
                nursery.start_soon(pump, target, client)
            await target.aclose()
            ends.clear()
        except* FAILURES as failures:
            # A service excuses only a handler's own connection, so the target's are caught.
            print(f"{client.channel.remote_address}: {failures.exceptions[0]!r}", file=sys.stderr)
        finally:
            for end in ends:
                end.channel.abort(reset=True)  # So that neither side takes a part for the whole.

    serve = {"host": options.host, "tls": server_tls, "initializer": close_when_idle}
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with (
            loopgroup.EventLoopGroup(options.loops, library="trio") as group,
            trio.open_nursery() as nursery,
        ):
            server = await nursery.start(
                functools.partial(group.serve_tcp, relay, options.port, **serve)
            )
            print(f"listening on port {server.port}", flush=True)
            await anext(signals)
            print("draining", flush=True)
            await server.drain(options.drain)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", help="HOST:PORT")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--loops", type=int)
    parser.add_argument("--cert", help="serve TLS, with the key and chain in this PEM file")
    parser.add_argument("--target-tls", action="store_true", help="speak TLS to the target")
    parser.add_argument("--target-ca", help="the same, trusting the authority in this PEM file")
    parser.add_argument("--idle", type=float, default=60, help="seconds of silence to allow")
    parser.add_argument("--drain", type=float, default=30, help="seconds to wait after SIGTERM")
    trio.run(main, parser.parse_args())
