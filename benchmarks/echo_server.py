"""One echo server on 127.0.0.1, which runs until it is killed."""

import argparse
import asyncio
import contextlib
import ssl

import anyio
from anyio.streams.tls import TLSListener
from common import loop_factory, spin

import loopgroup

HOST = "127.0.0.1"


async def echo(stream):
    async for chunk in stream:
        await stream.send(chunk)


class EchoHandler(loopgroup.ChannelHandler):
    def channel_read(self, ctx, message):
        ctx.write_and_flush(message)


class EchoProtocol(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.transport.write(data)


class HelloProtocol(EchoProtocol):
    """HTTP, for requests without a body that arrive whole."""

    def data_received(self, data):
        self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello")


class EchoDatagrams(asyncio.DatagramProtocol):
    def connection_made(self, transport):
        self.transport = transport

    def datagram_received(self, data, address):
        self.transport.sendto(data, address)


def serve_on_group(style, library, options, tls):
    async def work_then_echo(stream):
        async for chunk in stream:
            spin(options.spin)
            await stream.send(chunk)

    async def main():
        how = {
            "stream": {"handler": work_then_echo if options.spin else echo},
            "pipeline": {"initializer": lambda channel: channel.pipeline.add_last(EchoHandler())},
        }[style]
        async with loopgroup.EventLoopGroup(options.loops, library=library) as group:
            if options.udp:
                await group.open_udp(options.port, **how)
                await anyio.sleep_forever()
            await group.serve_tcp(port=options.port, tls=tls, **how)

    anyio.run(main)


def serve_with_anyio(library, options, tls):
    async def guarded_echo(stream):
        with contextlib.suppress(anyio.BrokenResourceError):
            async with stream:
                await echo(stream)

    async def main():
        listener = await anyio.create_tcp_listener(local_host=HOST, local_port=options.port)
        await (TLSListener(listener, tls) if tls else listener).serve(guarded_echo)

    if library == "trio":
        anyio.run(main, backend="trio")
    else:
        anyio.run(main, backend_options={"loop_factory": loop_factory(library)})


def serve_protocol(library, options, tls):
    async def main():
        loop = asyncio.get_running_loop()
        if options.udp:
            server, _ = await loop.create_datagram_endpoint(EchoDatagrams, (HOST, options.port))
        else:
            protocol = HelloProtocol if options.http else EchoProtocol
            server = await loop.create_server(protocol, HOST, options.port, ssl=tls, backlog=4096)
        with contextlib.closing(server):
            await loop.create_future()

    asyncio.run(main(), loop_factory=loop_factory(library))


def serve_with_trio(options):
    import trio

    async def handle(stream):
        with contextlib.suppress(trio.BrokenResourceError):
            async for chunk in stream:
                await stream.send_all(chunk)

    trio.run(lambda: trio.serve_tcp(handle, options.port, host=HOST))


def serve_with_tonio(options):
    import tonio.colored as tonio
    from tonio.colored.net import serve_tcp

    async def handle(stream):
        with contextlib.suppress(OSError):
            while chunk := await stream.receive_some():
                if options.spin:
                    spin(options.spin)
                await stream.send_all(chunk)

    async def main():
        await serve_tcp(handle, host=HOST, port=options.port)

    tonio.run(main(), threads=options.loops)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("style", choices=["stream", "pipeline", "anyio", "protocol", "native"])
    parser.add_argument("library")
    parser.add_argument("port", type=int)
    parser.add_argument("--loops", type=int, default=1)
    parser.add_argument("--spin", type=int, default=0, help="steps of work for each message")
    parser.add_argument("--certificate")
    parser.add_argument("--udp", action="store_true")
    parser.add_argument("--http", action="store_true", help="a protocol answers, and does not echo")
    options = parser.parse_args()
    tls = None
    if options.certificate:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(options.certificate)
    if options.style == "anyio":
        serve_with_anyio(options.library, options, tls)
    elif options.style == "protocol":
        serve_protocol(options.library, options, tls)
    elif options.style == "native":
        {"trio": serve_with_trio, "tonio": serve_with_tonio}[options.library](options)
    else:
        serve_on_group(options.style, options.library, options, tls)


if __name__ == "__main__":
    main()
