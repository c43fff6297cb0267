"""`send_file` against a blocking reader in a server of its own, whose memory can be watched."""

import hashlib
import socket
import sys
import time

import psutil
import pytest
from programs import running
from tool_support import AUTHORITY, BLOCK, client_context, dial

MIB = 48
SERVER = """
import socket, ssl, sys, loopgroup

fd, selector, path, certificate = sys.argv[1:]
tls = None
if certificate:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)

async def answer(stream):
    await stream.send(b"<")
    await stream.receive()
    with open(path, "rb") as file:
        count = await stream.send_file(file, 1)
    await stream.send(b">%d" % count)

with loopgroup.EventLoopGroup(1, selector=selector) as group:
    group.submit(group.serve_socket, answer, socket.socket(fileno=int(fd)), tls=tls).result()
"""


@pytest.fixture(scope="module")
def big_file(tmp_path_factory):
    """Its path, and the digest of what a client should get."""
    path, expected = tmp_path_factory.mktemp("send_file") / "big", hashlib.sha256()
    with path.open("wb") as file:
        file.write(b"-")
        for number in range(MIB):
            file.write(block := number.to_bytes(4) + BLOCK[4:])
            expected.update(block)
    expected.update(b">%d" % (MIB * len(BLOCK)))
    yield path, expected.hexdigest()
    path.unlink()


@pytest.mark.parametrize("tls", [False, True])
def test_a_slow_reader_gets_a_large_file_whole_in_flat_memory(
    big_file, tmp_path, monkeypatch, selector, tls
):
    monkeypatch.setenv("MIMALLOC_PURGE_DELAY", "0")  # Or freed pages count, without the GIL.
    (path, expected), pem = big_file, tmp_path / "pem"
    AUTHORITY.issue_cert("a.test").private_key_and_cert_chain_pem.write_to_path(pem)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, sock = listener.fileno(), dial(listener.getsockname()[1])
        with (
            running(
                sys.executable, "-c", SERVER, fd, selector, path, pem if tls else "", pass_fds=[fd]
            ) as server,
            client_context().wrap_socket(sock, server_hostname="a.test") if tls else sock as sock,
            sock.makefile("rb") as reader,
        ):
            assert reader.read(1) == b"<"
            memory, got = [psutil.Process(server.pid).memory_info().rss], hashlib.sha256()
            sock.sendall(b"?")
            if not tls:  # `ssl` has no half-close.
                sock.shutdown(socket.SHUT_WR)
            for number, block in enumerate(iter(lambda: reader.read(len(BLOCK)), b"")):
                got.update(block)
                if number in (0, MIB // 2):
                    time.sleep(0.1)  # Long enough for a sender with no back-pressure to swell.
                    memory.append(psutil.Process(server.pid).memory_info().rss)
    assert got.hexdigest() == expected
    assert max(memory) - memory[0] < 16 * len(BLOCK)
