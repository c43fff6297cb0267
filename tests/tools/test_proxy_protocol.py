import asyncio
import logging
import socket
import struct

import pytest
from anyio.abc import SocketAttribute
from programs import haproxy
from support import echo, parked, serving, until
from tool_support import (
    client_context,
    collect,
    dial,
    is_cut_off,
    read_to_eof,
    server_context,
    settle,
)

from loopgroup.testing import ManualClock

pytestmark = pytest.mark.anyio

V1 = b"PROXY TCP4 192.0.2.7 192.0.2.1 50000 443\r\n"
IPV4 = (("192.0.2.7", 50000), ("192.0.2.1", 443))
IPV6 = (("2001:db8::7", 50000, 0, 0), ("::1", 443, 0, 0))


def v2(command, protocol, body, length=None):
    fixed = struct.pack("!BBH", command, protocol, len(body) if length is None else length)
    return b"\r\n\r\n\0\r\nQUIT\n" + fixed + body


def packed(family, addresses):
    hosts = b"".join(socket.inet_pton(family, address[0]) for address in addresses)
    return hosts + b"".join(address[1].to_bytes(2) for address in addresses)


async def tell_addresses(stream):
    """Answers the first byte with the channel's addresses and that byte."""
    first, channel = await stream.receive(1), stream.channel
    await stream.send(repr((channel.remote_address, channel.local_address, first)).encode())


GOOD = {
    "v1 IPv4": (V1, IPV4),
    "v1 IPv6": (b"PROXY TCP6 2001:DB8:0::7 ::1 50000 443\r\n", IPV6),
    "v1 unknown": (b"PROXY UNKNOWN\r\n", None),
    "v1 longest": (b"PROXY UNKNOWN ".ljust(105, b"f") + b"\r\n", None),
    "v2 IPv4, extended": (v2(0x21, 0x11, packed(socket.AF_INET, IPV4) + b"\4\0\2ab"), IPV4),
    "v2 IPv6": (v2(0x21, 0x21, packed(socket.AF_INET6, IPV6)), IPV6),
    "v2 Unix": (v2(0x21, 0x31, struct.pack("108s108s", b"/from", b"\0to")), ("/from", b"\0to")),
    "v2 local": (v2(0x20, 0x11, packed(socket.AF_INET, IPV4)), None),
    "v2 unspecified": (v2(0x21, 0, b""), None),
}


@pytest.mark.parametrize("case", GOOD)
async def test_a_header_means_the_same_whole_or_a_byte_at_a_time(make_group, case):
    header, addresses = GOOD[case]
    async with (
        make_group(1) as group,
        serving(group.serve_tcp, tell_addresses, proxy_protocol=True) as server,
    ):
        for pieces in ([header + b"x"], [bytes([byte]) for byte in header + b"x"]):
            with dial(server.port) as sock:
                for piece in pieces:
                    sock.sendall(piece)
                    settle(group.loops[0])
                expected = addresses or (sock.getsockname(), sock.getpeername())
                assert read_to_eof(sock) == repr((*expected, b"x")).encode()


BAD = [
    (b"G", "is missing"),
    (b"\x16\3\1", "is missing"),
    (b"proxy TCP4", "is missing"),
    (b"PROXY " + b"x" * 101, "too long"),
    (V1.replace(b"\r", b""), "CRLF"),
    (V1.replace(b" 443", b""), "two ports"),
    (V1.replace(b"TCP4", b"TCP6"), "bad AF_INET6 address"),
    (V1.replace(b".7", b".\xff\0"), "bad AF_INET address"),
    (V1.replace(b"443", b"65536"), "bad port"),
    (V1.replace(b"443", b"0443"), "bad port"),
    (V1.replace(b"443", b"+443"), "bad port"),
    (v2(0x31, 0x11, bytes(12)), "unknown version"),
    (v2(0x21, 0x41, bytes(12)), "unknown address family"),
    (v2(0x21, 0x21, bytes(12)), "too short"),
    (v2(0x21, 0x11, b"", length=65535), "too long"),
]


async def test_a_bad_header_is_refused_at_once_and_costs_only_its_connection(group, caplog):
    caplog.set_level(logging.DEBUG, "loopgroup")
    options = {"proxy_protocol": True, "handshake_timeout": 60}
    async with serving(group.serve_tcp, echo, **options) as server:
        for count, (header, cause) in enumerate([*BAD, (V1[:9], "ended before")], 1):
            caplog.clear()
            with dial(server.port) as sock:
                sock.sendall(header)
                if cause == "ended before":
                    sock.shutdown(socket.SHUT_WR)
                assert is_cut_off(sock)
            await until(lambda: server.statistics().peer_errors == count)  # noqa: B023
            assert "PeerError" in caplog.text and cause in caplog.text
        with dial(server.port) as sock:
            sock.sendall(V1 + b"fine")
            assert sock.recv(4) == b"fine"


@pytest.mark.parametrize("tls", ["none", "one", "by name"])
async def test_the_header_and_the_handshake_share_one_timeout(make_group, tls):
    clock, context = ManualClock(), server_context("a.test")
    options = {"tls": {"none": None, "one": context, "by name": {None: context}}[tls]}
    async with (
        make_group(1, clock=clock) as group,
        serving(group.serve_tcp, echo, proxy_protocol=True, **options) as server,
    ):
        with dial(server.port) as sock:
            await until(lambda: group.loops[0].statistics().channels)
            await clock.advance(9)
            sock.sendall(V1[:-1] if tls == "none" else V1)
            settle(group.loops[0])
            assert server.statistics().connections == 1
            await clock.advance(1.001)
            assert is_cut_off(sock)
        await until(lambda: server.statistics().peer_errors == 1)


async def test_cancelling_the_service_closes_those_that_are_in_their_header(group):
    async with serving(group.serve_tcp, echo, proxy_protocol=True) as server:
        sock = dial(server.port)
        sock.sendall(b"PROXY ")
        await until(lambda: any(loop.channels for loop in group.statistics()))
    with sock:
        assert is_cut_off(sock) and server.statistics().peer_errors == 0


async def test_a_unix_service_takes_a_header_and_an_eof_that_came_together(group, tmp_path):
    async def tell(stream):
        address = stream.extra(SocketAttribute.remote_address)
        await stream.send(repr((address, await collect(stream))).encode())

    async with serving(group.serve_unix, tell, tmp_path / "s", proxy_protocol=True):
        with socket.socket(socket.AF_UNIX) as sock:
            with parked(group.loops[0]), parked(group.loops[1]):
                sock.connect(str(tmp_path / "s"))
                sock.sendall(V1 + b"all")
                sock.shutdown(socket.SHUT_WR)
            assert read_to_eof(sock) == repr((IPV4[0], b"all")).encode()


async def test_an_asyncio_protocol_sees_the_clients_addresses(group):
    class Tell(asyncio.Protocol):
        def connection_made(self, transport):
            names = tuple(map(transport.get_extra_info, ["peername", "sockname"]))
            transport.write(repr(names).encode())
            transport.close()

    async with serving(group.serve_tcp, protocol_factory=Tell, proxy_protocol=True) as server:
        with dial(server.port) as sock:
            sock.sendall(V1)
            assert read_to_eof(sock) == repr(IPV4).encode()


@pytest.mark.parametrize(("flag", "tls"), [("send-proxy", False), ("send-proxy-v2", True)])
@pytest.mark.needs("haproxy")
async def test_haproxy_passes_on_its_clients_address(group, tmp_path, flag, tls):
    options = {"proxy_protocol": True, "tls": server_context("a.test") if tls else None}
    async with serving(group.serve_tcp, tell_addresses, **options) as server:
        with haproxy(tmp_path, f"127.0.0.1:{server.port} {flag}") as port:
            sock = dial(port)
            with (
                client_context().wrap_socket(sock, server_hostname="a.test")
                if tls
                else sock as sock
            ):
                expected = sock.getsockname(), ("127.0.0.1", port), b"x"
                sock.sendall(b"x")
                assert read_to_eof(sock) == repr(expected).encode()


@pytest.mark.parametrize("flag", ["send-proxy", "send-proxy-v2"])
@pytest.mark.needs("haproxy")
async def test_haproxys_health_checks_pass(group, tmp_path, flag):
    async def greet(stream):
        greeted.append(stream.channel.local_address)
        await stream.send(b"ready")

    greeted = []
    async with serving(group.serve_tcp, greet, proxy_protocol=True) as server:
        target = f"127.0.0.1:{server.port} {flag} check inter 20 fall 1"
        check = "\n  timeout check 10s\n  option tcp-check\n  tcp-check expect string ready"
        with haproxy(tmp_path, target + check) as port:
            await until(lambda: len(greeted) >= 3)
            assert greeted[:3] == [server.address] * 3
            await until(lambda: is_served(port))


def is_served(port):
    with dial(port) as sock:
        return read_to_eof(sock) == b"ready"
