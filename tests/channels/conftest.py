import socket

import pytest
from support import tcp_pair


@pytest.fixture
def pair():
    """A socket to register, and its blocking peer. Small buffers make it quick to fill."""
    ours, theirs = tcp_pair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 * 1024)
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * 1024)
    theirs.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    with ours, theirs:
        yield ours, theirs


@pytest.fixture
def ours(pair, group):
    yield pair[0]
    group.shutdown_gracefully(0, 1).result(10)  # Before the socket is closed under it.


@pytest.fixture
def theirs(pair):
    return pair[1]
