"""A Redis server with PING, GET, SET, INCR and DEL, as a pipeline.

python examples/redis_server.py --port 6380 --loops 2
redis-cli -p 6380 incr visits
"""

import argparse
import contextlib
import functools
import threading

import anyio

import loopgroup
from loopgroup.codecs import ByteToMessageDecoder, CorruptFrameError, FrameTooLongError

MAX_LINE = 4096
MAX_WORDS = 1024
MAX_COMMAND = 1024 * 1024


class CommandDecoder(ByteToMessageDecoder):
    """Gives each command as a list of words. It consumes each part as soon as it is whole."""

    def __init__(self):
        self.words = []
        self.missing = 0  # Words still to come in this command.
        self.size = None  # Of the next word, once its header has been read.
        self.room = MAX_COMMAND
        self.searched = 0

    def decode(self, ctx, buffer):
        if self.size is not None:
            return self.take_word(buffer, self.size)
        end = buffer.find(b"\n", self.searched, MAX_LINE)
        if end < 0:
            if len(buffer) >= MAX_LINE:
                raise FrameTooLongError("line too long")
            self.searched = len(buffer)
            return None
        line = bytes(buffer[:end]).rstrip(b"\r")
        del buffer[: end + 1]
        self.searched = 0
        if self.missing:
            self.size = header(line, b"$", self.room)
            self.room -= self.size
        elif line.startswith(b"*"):
            self.words, self.missing, self.room = [], header(line, b"*", MAX_WORDS), MAX_COMMAND
        else:
            return line.split() or None  # An inline command, as typed into telnet.
        return None

    def take_word(self, buffer, size):
        if len(buffer) < size + 2:
            return None
        self.words.append(bytes(buffer[:size]))
        del buffer[: size + 2]
        self.size = None
        self.missing -= 1
        return None if self.missing else self.words


def header(line, mark, most):
    digits = line[1:]
    if line[:1] != mark or not digits.isdigit() or len(digits) > 9 or int(digits) > most:
        raise CorruptFrameError(f"expected {mark.decode()} and a count of at most {most}")
    return int(digits)


class Store(loopgroup.ChannelHandler):
    """One instance serves every connection, on every loop."""

    def __init__(self):
        self.lock = threading.Lock()
        self.values = {}  # Any loop, holding lock.

    def channel_read(self, ctx, message):
        command, *arguments = message
        with self.lock:
            reply = self.execute(command.upper(), arguments)
        for part in reply:
            ctx.write(part)

    def channel_read_complete(self, ctx):
        ctx.flush()  # Once for a whole batch of pipelined commands.

    def channel_writability_changed(self, ctx):
        ctx.channel.auto_read = ctx.channel.is_writable  # Who takes no replies gets no service.

    def exception_caught(self, ctx, exception):
        if isinstance(exception, loopgroup.PeerError):
            ctx.write_and_flush(f"-ERR Protocol error: {exception}\r\n".encode())
        ctx.fire_exception_caught(exception)

    def execute(self, name, arguments):
        match name, arguments:
            case b"PING", []:
                return [b"+PONG\r\n"]
            case b"PING", [text]:
                return bulk(text)
            case b"GET", [key]:
                return bulk(self.values.get(key))
            case b"SET", [key, value]:
                self.values[key] = value
                return [b"+OK\r\n"]
            case b"INCR", [key]:
                value = self.values.get(key, b"0")
                if len(value) > 18 or not value.removeprefix(b"-").isdigit():
                    return [b"-ERR value is not an integer or out of range\r\n"]
                self.values[key] = b"%d" % (int(value) + 1)
                return [b":%b\r\n" % self.values[key]]
            case b"DEL", [_, *_]:
                return [b":%d\r\n" % sum(self.values.pop(k, None) is not None for k in arguments)]
        return [b"-ERR unknown command, or wrong number of arguments\r\n"]


def bulk(value):
    # In parts, so that a thousand queued replies share one copy of the value.
    return [b"$-1\r\n"] if value is None else [b"$%d\r\n" % len(value), value, b"\r\n"]


async def main(options):
    store = Store()

    def initializer(channel):
        channel.pipeline.add_last(CommandDecoder(), store)

    async with loopgroup.EventLoopGroup(options.loops) as group, anyio.create_task_group() as tasks:
        server = await tasks.start(
            functools.partial(group.serve_tcp, port=options.port, initializer=initializer)
        )
        print(f"listening on port {server.port}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A Redis server, as a pipeline.")
    parser.add_argument("--port", type=int, default=6380)
    parser.add_argument("--loops", type=int)
    with contextlib.suppress(KeyboardInterrupt):
        anyio.run(main, parser.parse_args())
