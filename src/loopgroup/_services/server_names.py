"""Choosing a TLS context by the name that the client asks for (SNI).

`ssl` can switch contexts in mid-handshake, with `sni_callback`. But that changes only the
certificate: whether clients must show one, and which versions are allowed, stay as the
first context had them. So we read the name ourselves, and begin with the right context.
"""

from __future__ import annotations

import ssl
import struct
from collections.abc import Mapping
from typing import Any, TypeAlias

from .._errors import PeerError
from .._hostnames import to_ascii
from .parsing import Parser

# A mapping's key type has to match exactly, hence both.
ServerTls: TypeAlias = (
    ssl.SSLContext | Mapping[str | None, ssl.SSLContext] | Mapping[str, ssl.SSLContext]
)

UNRECOGNIZED_NAME_ALERT = bytes([21, 3, 3, 0, 2, 2, 112])

_HANDSHAKE_RECORD = 22
_CLIENT_HELLO = 1
_SERVER_NAME = 0
_LONGEST_HELLO = 64 * 1024  # As it arrives, with the headers of its records.


class UnknownServerNameError(PeerError):
    """No certificate fits the name that a client asked for."""


def require_server_context(context: object, name: str) -> None:
    if not isinstance(context, ssl.SSLContext):
        raise TypeError(f"{name} must be an ssl.SSLContext, not {type(context).__name__}")
    if context.protocol == ssl.PROTOCOL_TLS_CLIENT:
        raise ValueError(
            f"{name} is a client's context: make a server's, with "
            "ssl.create_default_context(ssl.Purpose.CLIENT_AUTH) and load_cert_chain()"
        )


class Certificates:
    """Contexts by server name. It never changes, so any thread may use it."""

    def __init__(self, contexts: Mapping[Any, ssl.SSLContext]) -> None:
        if not contexts:
            raise ValueError("tls is empty: map at least one name, or None, to a context")
        self._contexts: dict[str | None, ssl.SSLContext] = {}
        for name, context in contexts.items():
            require_server_context(context, f"tls[{name!r}]")
            pattern = None if name is None else _pattern(name)
            if self._contexts.setdefault(pattern, context) is not context:
                raise ValueError(f"tls has two contexts for {pattern!r}: keep one")

    def choose(self, name: str | None) -> ssl.SSLContext:
        """By the name itself, then by a wildcard for its first label, then the default."""
        patterns: list[str | None] = [None]
        if name is not None:
            label, _, parent = _normal(name).partition(".")
            patterns[:0] = [_normal(name), f"*.{parent}"] if label else []
        for pattern in patterns:
            if pattern in self._contexts:
                return self._contexts[pattern]
        asked = "gave no server name" if name is None else f"asked for {name[:255]!r}"
        raise UnknownServerNameError(f"the client {asked}, and tls has no context for that")


def _normal(name: str) -> str:
    return name.lower().removesuffix(".")


def _pattern(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"the keys of tls must be names or None, not {name!r}")
    domain = name.removeprefix("*.")
    if not domain or "*" in domain:
        raise ValueError(
            f"tls cannot match {name!r}: use a name, '*.' before a name, or None for the default"
        )
    return name.removesuffix(domain) + _normal(to_ascii(domain))


def read_server_name() -> Parser[str | None]:
    """Read a ClientHello, which may span records (RFC 8446, 5.1)."""
    hello = bytearray()
    size = 4  # Its header, which gives the rest.
    arrived = 0
    while len(hello) < size:
        if (kind := (yield 1)[0]) != _HANDSHAKE_RECORD:
            raise PeerError(f"the client is not speaking TLS: a record began with {kind:#04x}")
        length = int.from_bytes((yield 4)[2:])
        arrived += 5 + length
        hello += yield length
        if len(hello) >= 4:
            size = 4 + int.from_bytes(hello[1:4])
        if max(arrived, size) > _LONGEST_HELLO:
            raise PeerError(f"the TLS ClientHello is longer than {_LONGEST_HELLO} bytes")
    try:
        return _find_name(bytes(hello[:size]))
    except (ValueError, struct.error):
        raise PeerError("the TLS ClientHello is malformed") from None


def _find_name(hello: bytes) -> str | None:
    """RFC 8446, 4.1.2, and RFC 6066, 3. OpenSSL checks everything else afterwards."""
    if hello[0] != _CLIENT_HELLO:
        raise ValueError
    position = 4 + 2 + 32  # The header, the version and the random bytes.
    for width in (1, 2, 1):  # The session, the ciphers and the compression methods.
        _, position = _vector(hello, position, width)
    if position == len(hello):
        return None  # Before TLS 1.3, extensions are optional.
    extensions, _ = _vector(hello, position, 2)
    position = 0
    while position < len(extensions):
        (kind,) = struct.unpack_from("!H", extensions, position)
        body, position = _vector(extensions, position + 2, 2)
        if kind == _SERVER_NAME:
            names, _ = _vector(body, 0, 2)
            return _vector(names, 1, 2)[0].decode("ascii")
    return None


def _vector(data: bytes, position: int, width: int) -> tuple[bytes, int]:
    """The bytes that follow a length of `width` bytes, and where they end."""
    start = position + width
    end = start + int.from_bytes(data[position:start])
    if end > len(data):
        raise ValueError
    return data[start:end], end
