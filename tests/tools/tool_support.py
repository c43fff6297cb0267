"""Certificates and blocking peers that the tools' tests share."""

import hashlib
import random
import socket
import ssl
import struct

import anyio
import trustme
from support import BACKSTOP

AUTHORITY = trustme.CA()
BLOCK = random.Random(0).randbytes(1024 * 1024)

in_thread = anyio.to_thread.run_sync


def server_context(*names):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    AUTHORITY.issue_cert(*names, common_name=names[0]).configure_cert(context)
    return context


def client_context():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    AUTHORITY.configure_trust(context)
    return context


def dial(port):
    sock = socket.create_connection(("127.0.0.1", port), BACKSTOP)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # So that pieces stay apart.
    return sock


def read_to_eof(sock):
    return b"".join(iter(lambda: sock.recv(1 << 18), b""))


def is_cut_off(sock):
    try:
        return sock.recv(1) == b""
    except ConnectionResetError:
        return True


def settle(loop):
    """Return once the loop has read what has been sent to it."""
    for _ in range(3):
        loop.submit(int).result(BACKSTOP)


def digest(data):
    """What to compare large transfers by, so that a failure is quick to print."""
    return len(data), hashlib.sha256(data).hexdigest()


def reset(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


def fill(sock):
    """Send until everything between here and a reader that is not reading is full."""
    count = 0
    sock.settimeout(0.1)
    try:
        while count < 256 * len(BLOCK):
            count += sock.send(memoryview(BLOCK)[count % len(BLOCK) :])
    except TimeoutError:
        pass
    sock.settimeout(BACKSTOP)
    return (BLOCK * (count // len(BLOCK) + 1))[:count]


async def collect(stream):
    return b"".join([chunk async for chunk in stream])
