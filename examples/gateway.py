"""A TLS gateway behind a load balancer that sends PROXY headers. SIGTERM or Ctrl-C drains it.

python examples/gateway.py --site a.test a.pem 8001 --site '*.b.test' b.pem 8002

Each site has its own certificate, and its own server on this machine.
"""

import argparse
import functools
import signal
import ssl

import anyio
from anyio.streams.tls import TLSAttribute

import loopgroup
from loopgroup.handlers import IdleStateHandler


async def main(options):
    contexts, ports = {}, {}
    for name, certificate, port in options.site:
        context = contexts[name] = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(certificate)
        ports[context] = int(port)

    async def forward(client: loopgroup.ByteStream):
        client.channel.pipeline.add_last(IdleStateHandler(both=options.idle, close=True))
        port = ports[client.extra(TLSAttribute.ssl_object).context]
        try:
            target = await group.connect_tcp("127.0.0.1", port)
            ending = "{} bytes in, {} out".format(*await loopgroup.relay(client, target))
        except (OSError, loopgroup.RelayError) as failure:
            ending = repr(failure)
        print(f"{client.channel.remote_address} to port {port}: {ending}\n", end="", flush=True)

    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with (
            loopgroup.EventLoopGroup(options.loops) as group,
            anyio.create_task_group() as tasks,
        ):
            serve = functools.partial(group.serve_tcp, tls=contexts, proxy_protocol=True)
            server = await tasks.start(serve, forward, options.port)
            print(f"listening on port {server.port}", flush=True)
            await anext(signals)
            print("draining", flush=True)
            await server.drain(options.drain)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A TLS gateway behind a load balancer.")
    parser.add_argument(
        "--site", nargs=3, action="append", required=True, metavar=("NAME", "PEM", "PORT")
    )
    parser.add_argument("--port", type=int, default=8443)
    parser.add_argument("--loops", type=int)
    parser.add_argument("--idle", type=float, default=60, help="seconds of silence to allow")
    parser.add_argument("--drain", type=float, default=30, help="seconds to wait after SIGTERM")
    anyio.run(main, parser.parse_args())
