"""Line chat across loops. A client that stops reading is dropped, and stalls nobody.

python examples/chat.py --port 9000
nc 127.0.0.1 9000    # Your first line is your name.
"""

import argparse
import contextlib
import functools

import anyio

import loopgroup
from loopgroup.codecs import LineDecoder, TextCodec

room = loopgroup.ChannelGroup(slow="close")


def initializer(channel: loopgroup.Channel):
    channel.pipeline.add_last(LineDecoder(max_length=4096), TextCodec())


async def chat(lines: loopgroup.MessageStream):
    name = (await lines.receive())[:32]
    room.add(lines.channel)  # It leaves the room when it closes.
    room.broadcast(f"* {name} joined\n")
    try:
        async for line in lines:
            room.broadcast(f"{name}: {line}\n", exclude=lines.channel)
    finally:
        room.broadcast(f"* {name} left\n", exclude=lines.channel)


async def main(options):
    async with loopgroup.EventLoopGroup(options.loops) as group, anyio.create_task_group() as tasks:
        serve = functools.partial(group.serve_tcp, initializer=initializer, messages=True)
        server = await tasks.start(serve, chat, options.port)
        print(f"listening on port {server.port}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Line chat across loops.")
    parser.add_argument("--port", type=int, default=9000)
    parser.add_argument("--loops", type=int)
    with contextlib.suppress(KeyboardInterrupt):
        anyio.run(main, parser.parse_args())
