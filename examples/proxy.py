"""A TCP and TLS proxy under trio. SIGTERM or Ctrl-C drains it.

python examples/proxy.py 127.0.0.1:8000 --port 8443 --cert key-and-chain.pem
"""

import argparse
import functools
import signal
import ssl
import sys

import trio

import loopgroup
from loopgroup.handlers import Idle, IdleStateHandler


class ResetWhenIdle(loopgroup.ChannelHandler):
    def user_event(self, ctx, event):
        if isinstance(event, Idle):
            ctx.channel.abort(reset=True)


async def main(options):
    host, _, port = options.target.rpartition(":")
    server_tls = target_tls = None
    if options.cert:
        server_tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        server_tls.load_cert_chain(options.cert)
    if options.target_tls or options.target_ca:
        target_tls = ssl.create_default_context(cafile=options.target_ca)

    async def forward(client: loopgroup.ByteStream):
        client.channel.pipeline.add_last(IdleStateHandler(both=options.idle), ResetWhenIdle())
        try:
            with trio.fail_after(options.idle):  # The target joins this loop.
                target = await group.connect_tcp(host.strip("[]"), int(port), tls=target_tls)
            await loopgroup.relay(client, target)
        except (OSError, trio.TooSlowError, loopgroup.RelayError) as failure:
            print(f"{client.channel.remote_address}: {failure!r}", file=sys.stderr)
            if client.channel.is_open:
                client.channel.abort(reset=True)

    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with (
            loopgroup.EventLoopGroup(options.loops, library="trio") as group,
            trio.open_nursery() as nursery,
        ):
            serve = functools.partial(group.serve_tcp, host=options.host, tls=server_tls)
            server = await nursery.start(serve, forward, options.port)
            print(f"listening on port {server.port}", flush=True)
            await anext(signals)
            print("draining", flush=True)
            await server.drain(options.drain)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A TCP and TLS proxy.")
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
