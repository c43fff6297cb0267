import asyncio
import socket
import ssl
import subprocess

import anyio
import pytest
import trustme
from anyio.streams.tls import TLSAttribute
from channel_support import (
    BIG,
    Recorder,
    adding,
    cancel_after,
    collect,
    dial,
    in_thread,
    is_cut_off,
    read_exactly,
    read_to_eof,
    settle,
)
from programs import program
from support import BACKSTOP, echo, serving, until

from loopgroup.testing import ManualClock

pytestmark = pytest.mark.anyio

AUTHORITY = trustme.CA()
CERTIFICATE = AUTHORITY.issue_cert("127.0.0.1", "one.test")


def server_context(certificate=CERTIFICATE):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate.configure_cert(context)
    return context


def client_context():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    AUTHORITY.configure_trust(context)
    return context


def connect(group, server, tls=None, **options):
    return group.connect_tcp("127.0.0.1", server.port, tls=tls or client_context(), **options)


def dial_tls(server):
    return client_context().wrap_socket(
        dial(server), server_hostname="one.test", suppress_ragged_eofs=False
    )


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
async def test_half_close_leaves_the_reply_to_come(group, version):
    async def reverse(stream):
        await stream.send((await collect(stream))[::-1])

    context = client_context()
    context.maximum_version = version
    async with (
        serving(group.serve_tcp, reverse, tls=server_context()) as server,
        await connect(group, server, context) as stream,
    ):
        await stream.send(BIG)
        await stream.send_eof()
        assert await collect(stream) == BIG[::-1]
        assert stream.extra(TLSAttribute.tls_version) == version.name.replace("_", ".")


async def test_a_client_that_sends_and_closes_at_once_is_heard_to_a_clean_end(group):
    heard = []

    async def listen(stream):
        heard.append(await collect(stream))

    context = client_context()
    async with serving(group.serve_tcp, listen, tls=server_context()) as server:
        for size in [1, 200_000] * 5:
            async with await connect(group, server, context) as stream:
                await stream.send(bytes(size))
        await server.drain()
    assert sorted(map(len, heard)) == [1] * 5 + [200_000] * 5


@pytest.mark.parametrize("tickets", [0, 1])
async def test_a_closing_client_waits_briefly_for_session_tickets(make_group, tickets):
    clock, context = ManualClock(), server_context()
    context.num_tickets = tickets
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    session = context.wrap_bio(incoming, outgoing, server_side=True)
    async with make_group(1, clock=clock) as group:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            connecting = group.submit(
                group.connect_tcp, *listener.getsockname(), tls=client_context()
            )
            sock = listener.accept()[0]
        with sock:
            incoming.write(sock.recv(65536))
            with pytest.raises(ssl.SSLWantReadError):
                session.do_handshake()
            sock.sendall(outgoing.read())
            channel = (await connecting).channel
            channel.write_and_flush(b"last words")
            closed = channel.close()
            await clock.advance(0.4)
            assert not channel.is_open and not closed.done()
            incoming.write(sock.recv(65536))
            assert session.read(99) == b"last words"
            sock.sendall(outgoing.read())
            if not tickets:
                await clock.advance(0.1)
            await closed
            read_to_eof(sock)  # Which a reset would interrupt.


async def test_the_server_is_verified_by_default(group):
    async with serving(group.serve_tcp, echo, tls=server_context()) as server:
        with pytest.raises(ssl.SSLCertVerificationError):
            await connect(group, server, True)
        with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
            await connect(group, server, server_hostname="two.test")
        await until(lambda: server.statistics().peer_errors == 2)


async def test_tls_on_a_unix_socket_needs_a_name(group, tmp_path):
    path = tmp_path / "s"
    async with serving(group.serve_unix, echo, path, tls=server_context()):
        with pytest.raises(ValueError, match="server_hostname"):
            await group.connect_unix(path, tls=client_context())
        stream = await group.connect_unix(path, tls=client_context(), server_hostname="one.test")
        await stream.aclose()


async def test_sni_and_alpn(group):
    front, other = server_context(), server_context(AUTHORITY.issue_cert("two.test"))
    front.sni_callback = lambda session, name, _: setattr(session, "context", other)
    other.set_alpn_protocols(["b"])
    context = client_context()
    context.set_alpn_protocols(["a", "b"])
    async with (
        serving(group.serve_tcp, echo, tls=front) as server,
        await connect(group, server, context, server_hostname="two.test") as stream,
    ):
        assert stream.extra(TLSAttribute.alpn_protocol) == "b"


async def test_client_certificates(group):
    async def greet(stream):
        names = stream.extra(TLSAttribute.peer_certificate)["subjectAltName"]
        await stream.send(names[0][1].encode())

    strict, known = server_context(), client_context()
    strict.verify_mode = ssl.CERT_REQUIRED
    AUTHORITY.configure_trust(strict)
    AUTHORITY.issue_cert("client.test").configure_cert(known)
    async with serving(group.serve_tcp, greet, tls=strict) as server:
        async with await connect(group, server, known) as stream:
            assert await collect(stream) == b"client.test"
        stranger = await connect(group, server)
        with pytest.raises(anyio.BrokenResourceError, match="CERTIFICATE_REQUIRED"):
            await stranger.receive()


async def test_a_silent_or_garbled_handshake_is_cut_while_others_are_served(make_group):
    clock = ManualClock()
    async with (
        make_group(clock=clock) as group,
        serving(group.serve_tcp, echo, tls=server_context()) as server,
    ):
        with dial(server) as silent, dial(server) as garbled, dial_tls(server) as polite:
            garbled.sendall(b"GET / HTTP/1.1\r\n\r\n")
            read_to_eof(garbled)
            await clock.advance(9.9)
            assert server.statistics().connections == 2
            await clock.advance(0.1)
            assert is_cut_off(silent)
            polite.sendall(b"x")
            assert polite.recv(1) == b"x"


async def test_a_clients_handshake_times_out_or_is_cancelled(group):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address, context = silent.getsockname(), client_context()
        with pytest.raises(TimeoutError, match="handshake"):
            await group.connect_tcp(*address, tls=context, handshake_timeout=0.001)
        for steps in (0, 5, 20, 200):
            await cancel_after(steps, lambda: group.connect_tcp(*address, tls=context))
        await until(lambda: not any(stats.channels for stats in group.statistics()))


@pytest.mark.parametrize("clean", [True, False])
async def test_a_truncated_stream_is_told_from_a_clean_end(group, clean):
    endings = []

    async def handler(stream):
        assert await stream.receive() == b"all"
        with pytest.raises((anyio.EndOfStream, anyio.BrokenResourceError)) as caught:
            await stream.receive()
        endings.append(caught.value)

    async with serving(group.serve_tcp, handler, tls=server_context()) as server:
        with dial_tls(server) as sock:
            sock.sendall(b"all")
            sock.unwrap() if clean else sock.shutdown(socket.SHUT_WR)
            await until(lambda: endings)
    assert isinstance(endings[0], anyio.EndOfStream) == clean
    assert clean or isinstance(endings[0].__cause__, ssl.SSLEOFError)


async def test_closing_is_bounded_when_the_peer_never_answers(group):
    closed = []

    async def handler(stream):
        stream.extra(anyio.abc.SocketAttribute.raw_socket).setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF, 4096
        )
        if await stream.receive() == b"stuck":
            await stream.send(BIG)
            stream.channel.close_timeout = 0.001
        try:
            await stream.aclose()
            closed.append("cleanly")
        except anyio.BrokenResourceError:
            closed.append("by force")

    async with serving(group.serve_tcp, handler, tls=server_context()) as server:
        for request in (b"quiet", b"stuck"):
            with dial_tls(server) as sock:
                sock.sendall(request)
                await until(lambda: not server.statistics().connections)
    assert closed == ["cleanly", "by force"]


async def test_bytes_behind_the_handshake_wait_for_the_pipeline(make_group):
    recorder, group = Recorder(), make_group(1)
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    session = client_context().wrap_bio(incoming, outgoing, server_hostname="one.test")
    async with serving(
        group.serve_tcp, initializer=adding(recorder), tls=server_context()
    ) as server:
        with dial(server) as sock:
            while not session.version():
                try:
                    session.do_handshake()
                except ssl.SSLWantReadError:
                    sock.sendall(outgoing.read())
                    incoming.write(sock.recv(65536))
            session.write(b"early")
            records = outgoing.read()
            sock.sendall(records[:-3])
            settle(group.loops[0])
            sock.sendall(records[-3:])
            await until(lambda: recorder.given("channel_read") == [b"early"])
    assert recorder.names.index("channel_active") < recorder.names.index("channel_read")


async def test_a_tls_channel_moves_but_cannot_be_detached(group):
    async def wander(stream):
        with pytest.raises(RuntimeError, match="TLS"):
            await stream.channel.detach()
        async for chunk in stream:
            await stream.channel.move_to(group.loops[1 - stream.channel.loop.index])
            await stream.send(chunk)

    async with serving(group.serve_tcp, wander, tls=server_context()) as server:
        with dial_tls(server) as sock:
            for size in (1, 100_000, 1):
                sock.sendall(BIG[:size])
                assert read_exactly(sock, size) == BIG[:size]


async def test_a_protocol_is_served_over_tls(group):
    class Version(asyncio.Protocol):
        def connection_made(self, transport):
            transport.write(transport.get_extra_info("ssl_object").version().encode())
            transport.close()

    async with serving(group.serve_tcp, protocol_factory=Version, tls=server_context()) as server:
        with dial_tls(server) as sock, in_thread(read_to_eof, sock) as received:
            pass
    assert received == [b"TLSv1.3"]


@pytest.mark.needs("openssl")
async def test_openssl_s_client(group, tmp_path):
    async def shout(stream):
        await stream.send((await stream.receive()).upper())

    AUTHORITY.cert_pem.write_to_path(tmp_path / "ca.pem")
    async with serving(group.serve_tcp, shout, tls=server_context()) as server:
        command = [program("openssl"), "s_client", "-quiet", "-verify_return_error"]
        command += ["-CAfile", "ca.pem", "-connect", f"127.0.0.1:{server.port}"]
        done = subprocess.run(
            command, input=b"hello\n", capture_output=True, cwd=tmp_path, timeout=BACKSTOP
        )
    assert (done.returncode, done.stdout) == (0, b"HELLO\n"), done.stderr
