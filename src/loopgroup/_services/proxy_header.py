"""HAProxy's PROXY protocol, versions 1 and 2: a proxy's first bytes say who its client is."""

from __future__ import annotations

import os
import socket
import struct
from typing import Any, NamedTuple

from .._errors import PeerError
from .parsing import Parser

_V1_SIGNATURE = b"PROXY "
_V1_LONGEST = 107  # With its CRLF.
_V1_FAMILIES = {b"TCP4": socket.AF_INET, b"TCP6": socket.AF_INET6}

_V2_SIGNATURE = b"\r\n\r\n\0\r\nQUIT\n"
_V2_LONGEST = 16 * 1024  # After the fixed part. HAProxy's own buffers hold no more.
_V2_LOCAL, _V2_PROXY = 0x20, 0x21
_V2_UNSPECIFIED = 0x00
# By the byte for family and transport. A proxy may carry its client's datagrams over TCP.
_V2_LAYOUTS = {
    family << 4 | transport: layout
    for family, layout in [
        (1, (socket.AF_INET, struct.Struct("!4s4sHH"))),
        (2, (socket.AF_INET6, struct.Struct("!16s16sHH"))),
        (3, (socket.AF_UNIX, struct.Struct("108s108s"))),
    ]
    for transport in (1, 2)
}


class Addresses(NamedTuple):
    """In the forms that a socket of their family gives."""

    remote: Any
    local: Any


def read_header() -> Parser[Addresses | None]:
    """None if the connection is the proxy's own, such as a health check."""
    # A byte at a time, so that a client that speaks another protocol is refused at once.
    start = b""
    while start not in (_V1_SIGNATURE, _V2_SIGNATURE):
        start += yield 1
        if not (_V1_SIGNATURE.startswith(start) or _V2_SIGNATURE.startswith(start)):
            raise PeerError(
                f"the PROXY header is missing: the connection began with {start!r}; "
                "have the proxy send one, or serve without proxy_protocol"
            )
    return (yield from _read_v1() if start == _V1_SIGNATURE else _read_v2())


def _read_v1() -> Parser[Addresses | None]:
    line = b""
    while not line.endswith(b"\n"):
        if len(_V1_SIGNATURE) + len(line) == _V1_LONGEST:
            raise PeerError(f"the PROXY header is too long: no end within {_V1_LONGEST} bytes")
        line += yield 1
    if not line.endswith(b"\r\n"):
        raise PeerError(f"the PROXY header does not end in CRLF: {line!r}")
    match line[:-2].split(b" "):
        case [b"UNKNOWN", *_]:
            return None
        case [protocol, source, target, source_port, target_port] if protocol in _V1_FAMILIES:
            family = _V1_FAMILIES[protocol]
            return Addresses(
                _ip_address(family, _v1_host(family, source), _v1_port(source_port)),
                _ip_address(family, _v1_host(family, target), _v1_port(target_port)),
            )
    raise PeerError(f"the PROXY header is not TCP4 or TCP6, two addresses and two ports: {line!r}")


def _v1_host(family: socket.AddressFamily, text: bytes) -> bytes:
    try:
        return socket.inet_pton(family, text.decode("ascii"))
    except (OSError, ValueError):
        raise PeerError(f"the PROXY header has a bad {family.name} address: {text!r}") from None


def _v1_port(text: bytes) -> int:
    # Leading zeros are forbidden, since some readers would take them for octal.
    if not text.isdigit() or int(text) > 65535 or b"%d" % int(text) != text:
        raise PeerError(f"the PROXY header has a bad port: {text!r}")
    return int(text)


def _read_v2() -> Parser[Addresses | None]:
    command, protocol, length = struct.unpack("!BBH", (yield 4))
    if command not in (_V2_LOCAL, _V2_PROXY):
        raise PeerError(f"the PROXY header has an unknown version or command: {command:#04x}")
    if length > _V2_LONGEST:
        raise PeerError(f"the PROXY header is too long: {length} bytes, of at most {_V2_LONGEST}")
    if command == _V2_LOCAL or protocol == _V2_UNSPECIFIED:
        yield length
        return None
    if protocol not in _V2_LAYOUTS:
        raise PeerError(f"the PROXY header has an unknown address family: {protocol:#04x}")
    family, layout = _V2_LAYOUTS[protocol]
    if length < layout.size:
        raise PeerError(f"the PROXY header is too short for {family.name}: {length} bytes")
    source, target, *ports = layout.unpack_from((yield length))  # Extensions follow, unread.
    if family == socket.AF_UNIX:
        return Addresses(_unix_address(source), _unix_address(target))
    return Addresses(_ip_address(family, source, ports[0]), _ip_address(family, target, ports[1]))


def _ip_address(family: socket.AddressFamily, packed: bytes, port: int) -> tuple[Any, ...]:
    host = socket.inet_ntop(family, packed)
    return (host, port) if family == socket.AF_INET else (host, port, 0, 0)


def _unix_address(padded: bytes) -> str | bytes:
    name = padded.rstrip(b"\0")
    return name if name.startswith(b"\0") else os.fsdecode(name.partition(b"\0")[0])
