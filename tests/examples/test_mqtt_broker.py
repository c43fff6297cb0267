import contextlib
import subprocess

import pytest
from example_servers import connect, listening, read_to_eof
from programs import program, running
from support import BACKSTOP

CONNECT = b"\x10\x0c\0\4MQTT\4\2\0\0\0\0"
CONNACK = b"\x20\2\0\0"


@pytest.fixture(scope="module")
def port():
    with listening("mqtt_broker.py") as (_, port):
        yield port


def command(name, port, *arguments):
    return [program(name), "-h", "127.0.0.1", "-p", str(port), "-V", "311", *arguments]


@contextlib.contextmanager
def subscriber(port, *arguments):
    """Give a function that waits for mosquitto_sub to end, and returns what it was sent."""
    subscribe = command("mosquitto_sub", port, "-d", "-W", BACKSTOP, "-F", "> %q %t %p", *arguments)
    with running(
        program("stdbuf"), "-oL", *subscribe, stdout=subprocess.PIPE, text=True
    ) as process:
        assert any(line.startswith("Subscribed") for line in process.stdout)
        yield lambda: [line[2:-1] for line in process.stdout if line.startswith("> ")]


def publish(port, topic, qos, *lines):
    arguments = command("mosquitto_pub", port, "-t", topic, "-q", str(qos), "-l")
    subprocess.run(arguments, input="\n".join(lines), text=True, check=True, timeout=BACKSTOP)


@pytest.mark.needs("mosquitto_pub", "mosquitto_sub", "stdbuf")
def test_subscribers_on_both_loops_get_every_message_in_order_at_their_own_qos(port):
    lines = [f"{number}" + "." * (number * 37 % 300) for number in range(500)] + ["." * 70_000]
    count = len(lines) + 1
    with (
        subscriber(port, "-t", "rooms/+/heat", "-q", "2", "-C", count) as careful,
        subscriber(port, "-t", "rooms/hall/#", "-t", "#", "-q", "0", "-C", count + 1) as hasty,
    ):
        publish(port, "$SYS/hidden", 1, "from wildcards")
        publish(port, "rooms/hall", 1, "parent")
        publish(port, "rooms/hall/heat", 1, *lines)
        publish(port, "rooms/den/heat", 0, "last")
        last = "0 rooms/den/heat last"
        assert careful() == [*(f"1 rooms/hall/heat {line}" for line in lines), last]
        assert hasty() == [
            "0 rooms/hall parent",
            *(f"0 rooms/hall/heat {line}" for line in lines),
            last,
        ]


def test_unsubscribing_pings_and_packets_split_at_every_byte(port):
    message = b"\x30\4\0\1tm"
    exchanges = [
        (CONNECT, CONNACK),
        (b"\x82\6\0\1\0\1t\0", b"\x90\3\0\1\0"),
        (message, message),
        (b"\xa2\5\0\2\0\1t", b"\xb0\2\0\2"),
        (message + b"\xc0\0", b"\xd0\0"),
    ]
    with connect(port) as sock, sock.makefile("rb") as replies:
        for request, reply in exchanges:
            for byte in request:
                sock.sendall(bytes([byte]))
            assert replies.read(len(reply)) == reply
        sock.sendall(b"\xe0\0")
        assert replies.read() == b""


@pytest.mark.parametrize(
    ("request_", "reply"),
    [
        (b"\xc0\0", b""),
        (CONNECT.replace(b"MQTT\4", b"MQTT\5"), b"\x20\2\0\1"),
        (b"\x10\xff\xff\xff\x7f", b""),
        (b"\x10\x80\x80\x80\x80\x80", b""),
        (CONNECT + b"\x30\3\0\x09t", CONNACK),
        (CONNECT + b"\x34\5\0\1t\0\1", CONNACK),
    ],
)
def test_a_bad_packet_costs_only_its_connection(port, request_, reply):
    with connect(port) as sock:
        sock.sendall(request_)
        assert read_to_eof(sock) == reply
    with connect(port) as sock:
        sock.sendall(CONNECT)
        assert sock.recv(4) == CONNACK
