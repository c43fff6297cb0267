"""`--proxy-protocol`. The addresses in the headers are only text: every socket is on loopback."""

import contextlib
import json
import socket
import ssl
import struct

import pytest
import trustme
from processes import family
from support import BACKSTOP
from websockets.sync.client import connect as open_websocket

CLIENT, SERVER = ["192.0.2.7", 50000], ["192.0.2.1", 443]
TEXT = b"PROXY TCP4 192.0.2.7 192.0.2.1 50000 443\r\n"
SIGNATURE = b"\r\n\r\n\0\r\nQUIT\n"
CLIENT_6, SERVER_6 = ["2001:db8::7", 50000], ["2001:db8::1", 443]
PACKED = [socket.inet_pton(socket.AF_INET6, host) for host, _ in (CLIENT_6, SERVER_6)]
BINARY = SIGNATURE + struct.pack("!BBH16s16sHH", 0x21, 0x21, 36, *PACKED, 50000, 443)
HEALTH_CHECK = SIGNATURE + b"\x20\0\0\0"
REQUEST = b"GET / HTTP/1.0\r\nX-Forwarded-For: 192.0.2.99\r\n\r\n"


def behind_a_proxy(*flags):
    return family("asgi_apps:tells_addresses", "--proxy-protocol", "--lifespan=off", *flags)


def dial(server, header):
    sock = socket.create_connection(("127.0.0.1", server.port()), BACKSTOP)
    sock.sendall(header)
    return sock


def addresses(sock, request=REQUEST):
    with sock, sock.makefile("rb") as response:
        sock.sendall(request)
        return json.loads(response.read().partition(b"\r\n\r\n")[2])


@pytest.mark.parametrize("flags", [["--http=h11"], ["--loops=2"], ["--workers=1"]])
def test_the_app_gets_the_addresses_in_the_header(flags):
    with behind_a_proxy(*flags) as server:
        assert addresses(dial(server, TEXT)) == [CLIENT, SERVER]
        assert addresses(dial(server, BINARY)) == [CLIENT_6, SERVER_6]
        sock = dial(server, HEALTH_CHECK)
        own = [list(sock.getsockname()), list(sock.getpeername())]
        assert addresses(sock, b"GET / HTTP/1.0\r\n\r\n") == own
        with open_websocket("ws://a/", sock=dial(server, TEXT)) as websocket:
            assert json.loads(websocket.recv(BACKSTOP)) == [CLIENT, SERVER]
        server.terminate()
        assert server.finish() == 0
    assert "ERROR" not in server.output


def test_the_header_comes_before_tls_and_a_connection_without_one_is_closed(tmp_path):
    authority, pem, context = trustme.CA(), tmp_path / "server.pem", ssl.create_default_context()
    authority.issue_cert("a").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(context)
    with behind_a_proxy("--ssl-certfile", pem) as server:
        with dial(server, REQUEST) as sock, contextlib.suppress(ConnectionResetError):
            assert sock.recv(1) == b""
        secured = context.wrap_socket(dial(server, TEXT), server_hostname="a")
        assert addresses(secured) == [CLIENT, SERVER]
