"""An MQTT 3.1.1 broker with QoS 0 and 1, whose clients are spread over the loops.

python examples/mqtt_broker.py --port 1883
mosquitto_sub -t 'rooms/+/heat' -q 1
mosquitto_pub -t rooms/hall/heat -q 1 -m 21

It keeps nothing: no sessions, wills or retained messages. A subscriber that falls behind is
dropped, and stalls nobody.
"""

import argparse
import contextlib
import functools
import itertools

import anyio

import loopgroup
from loopgroup.codecs import ByteToMessageDecoder, CorruptFrameError, FrameTooLongError
from loopgroup.handlers import IdleStateHandler

# A packet's first byte: its type, and the flags that the type requires.
CONNECT, CONNACK, PUBLISH, PUBLISH_QOS_1, PUBACK = 0x10, 0x20, 0x30, 0x32, 0x40
SUBSCRIBE, SUBACK, UNSUBSCRIBE, UNSUBACK = 0x82, 0x90, 0xA2, 0xB0
PINGREQ, PINGRESP, DISCONNECT = 0xC0, 0xD0, 0xE0
DUPLICATE_OR_RETAIN = 0x09
MAX_PACKET, MAX_FILTERS, MAX_FILTER = 256 * 1024, 100, 1024

subscribers = loopgroup.ChannelGroup(slow="close", max_backlog=4 * 1024 * 1024)


class PacketDecoder(ByteToMessageDecoder):
    """A packet is one byte, a length in up to four groups of seven bits, and a body."""

    def decode(self, ctx, buffer):
        length = 0
        for index, byte in enumerate(buffer[1:5]):
            length |= (byte & 0x7F) << 7 * index
            if length > MAX_PACKET or (index == 3 and byte & 0x80):
                raise FrameTooLongError(f"a packet is longer than {MAX_PACKET} bytes")
            if byte < 0x80 and len(buffer) >= (end := index + 2 + length):
                kind, body = buffer[0], buffer[index + 2 : end]
                del buffer[:end]
                return kind, body
            if byte < 0x80:
                break
        return None


def packet(kind, body=b""):
    header, length = [kind], len(body)
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + body


def take(body, count):
    if len(body) < count:
        raise CorruptFrameError("a packet ends too soon")
    field = bytes(body[:count])
    del body[:count]
    return field


def take_string(body):
    return take(body, int.from_bytes(take(body, 2)))


def matches(pattern, topic):
    if topic.startswith(b"$") and pattern.startswith((b"+", b"#")):
        return False
    for wanted, level in itertools.zip_longest(pattern.split(b"/"), topic.split(b"/")):
        if wanted == b"#":
            return True
        if level is None or wanted not in (b"+", level):
            return False
    return True


class Subscriptions(loopgroup.ChannelHandler):
    """Picks one client's messages out of all. It runs on that client's loop, so needs no lock."""

    sharable = False

    def __init__(self):
        self.filters = {}
        self.sent = 0

    def add(self, pattern, qos):
        if len(self.filters) >= MAX_FILTERS or not 0 < len(pattern) <= MAX_FILTER:
            return 0x80
        self.filters[pattern] = min(qos, 1)
        return self.filters[pattern]

    def write(self, ctx, message):
        if isinstance(message, bytes):
            return ctx.write(message)
        payload, topic, qos = message
        if granted := [most for pattern, most in self.filters.items() if matches(pattern, topic)]:
            kind, head = PUBLISH, len(topic).to_bytes(2) + topic
            if qos and max(granted):
                self.sent += 1
                kind, head = PUBLISH_QOS_1, head + (self.sent % 0xFFFF + 1).to_bytes(2)
            ctx.write(packet(kind, head + payload))


def initializer(channel: loopgroup.Channel):
    channel.pipeline.add_last(IdleStateHandler(read=10, close=True), PacketDecoder())


async def session(client: loopgroup.MessageStream):
    kind, body = await client.receive()
    if kind != CONNECT:
        raise loopgroup.PeerError("the first packet must be CONNECT")
    if (take_string(body), take(body, 1)) != (b"MQTT", b"\4"):
        return await client.send(packet(CONNACK, b"\0\1"))  # Another version of the protocol.
    keep_alive = int.from_bytes(take(body, 3)[1:])
    pipeline, subscriptions = client.channel.pipeline, Subscriptions()
    pipeline.replace(IdleStateHandler, IdleStateHandler(read=1.5 * keep_alive, close=True))
    pipeline.add_last(subscriptions)
    await client.send(packet(CONNACK, b"\0\0"))

    async for kind, body in client:
        if kind & ~DUPLICATE_OR_RETAIN in (PUBLISH, PUBLISH_QOS_1):
            topic, qos = take_string(body), kind >> 1 & 1
            if not topic or b"+" in topic or b"#" in topic:
                raise loopgroup.PeerError("a topic is empty, or has a wildcard")
            number = take(body, 2 * qos)
            subscribers.broadcast((bytes(body), topic, qos))
            if qos:
                await client.send(packet(PUBACK, number))
        elif kind == SUBSCRIBE:
            reply = bytearray(take(body, 2))
            while body:
                reply.append(subscriptions.add(take_string(body), take(body, 1)[0]))
            subscribers.add(client.channel)  # It leaves when it closes.
            await client.send(packet(SUBACK, bytes(reply)))
        elif kind == UNSUBSCRIBE:
            number = take(body, 2)
            while body:
                subscriptions.filters.pop(take_string(body), None)
            await client.send(packet(UNSUBACK, number))
        elif kind == PINGREQ:
            await client.send(packet(PINGRESP))
        elif kind == DISCONNECT:
            return
        elif kind != PUBACK:  # With no session to resume, nothing is ever sent twice.
            raise loopgroup.PeerError(f"unexpected packet {kind:#04x}")


async def main(options):
    async with loopgroup.EventLoopGroup(options.loops) as group, anyio.create_task_group() as tasks:
        serve = functools.partial(group.serve_tcp, initializer=initializer, messages=True)
        server = await tasks.start(serve, session, options.port)
        print(f"listening on port {server.port}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="An MQTT 3.1.1 broker with QoS 0 and 1.")
    parser.add_argument("--port", type=int, default=1883)
    parser.add_argument("--loops", type=int)
    with contextlib.suppress(KeyboardInterrupt):
        anyio.run(main, parser.parse_args())
