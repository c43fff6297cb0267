import concurrent.futures
import contextlib
import random
import socket
import ssl
import time

import psutil
import pytest
import trustme
from example_servers import connect, listening, read_to_eof
from support import BACKSTOP


@contextlib.contextmanager
def proxied(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as target:
        target.settimeout(BACKSTOP)
        address = f"127.0.0.1:{target.getsockname()[1]}"
        with listening("proxy.py", address, *arguments) as (process, port):
            yield process, port, target


def accept(target):
    sock = target.accept()[0]
    sock.settimeout(BACKSTOP)
    return sock


def test_a_gigabyte_reaches_a_slow_reader_intact_in_flat_memory(monkeypatch):
    # Or a free-threaded Python's allocator keeps freed pages for a while, tens of MiB of them.
    monkeypatch.setenv("MIMALLOC_PURGE_DELAY", "0")
    block = random.Random(0).randbytes(1024 * 1024 - 8)

    def produce():
        with accept(target) as sock:
            for number in range(1024):
                sock.sendall(number.to_bytes(8))
                sock.sendall(block)

    with (
        proxied() as (process, port, target),
        concurrent.futures.ThreadPoolExecutor(1) as thread,
        connect(port) as sock,
        sock.makefile("rb") as reader,
    ):
        memory = [psutil.Process(process.pid).memory_info().rss]
        producing = thread.submit(produce)
        for number in range(1024):
            if number % 256 == 0:
                time.sleep(0.2)  # Long enough for a proxy with no backpressure to swell.
                memory.append(psutil.Process(process.pid).memory_info().rss)
            is_intact = reader.read(8) == number.to_bytes(8) and reader.read(len(block)) == block
            assert is_intact, number
        assert reader.read() == b""
        producing.result()
    assert max(memory) - memory[0] < 32 * 1024 * 1024


def test_half_close_and_draining_on_sigterm():
    with proxied() as (process, port, target), connect(port) as client, accept(target) as server:
        client.sendall(b"request")
        client.shutdown(socket.SHUT_WR)
        assert read_to_eof(server) == b"request"
        process.terminate()
        assert process.stdout.readline() == "draining\n"
        server.sendall(b"reply")
        server.close()
        assert read_to_eof(client) == b"reply"
        process.wait(BACKSTOP)


def test_an_idle_connection_or_a_dead_target_resets_only_that_client():
    with proxied("--idle", "0.2") as (_, port, target):
        with connect(port) as client, accept(target), pytest.raises(ConnectionResetError):
            client.recv(1)
        target.close()
        with pytest.raises(ConnectionResetError), connect(port) as client:
            client.recv(1)


def test_tls_on_both_sides(tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "cert")
    authority.cert_pem.write_to_path(tmp_path / "ca")
    front, back = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.configure_trust(front)
    certificate.configure_cert(back)
    with (
        proxied("--cert", tmp_path / "cert", "--target-ca", tmp_path / "ca") as (_, port, target),
        front.wrap_socket(connect(port), server_hostname="127.0.0.1") as client,
        back.wrap_socket(accept(target), server_side=True) as server,
    ):
        client.sendall(b"up")
        server.sendall(b"down")
        assert (server.recv(2), client.recv(4)) == (b"up", b"down")
