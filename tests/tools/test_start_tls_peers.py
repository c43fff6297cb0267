"""`start_tls` against smtplib and openssl."""

import contextlib
import smtplib
import socket
import ssl
import subprocess

import anyio
import pytest
from anyio.streams.tls import TLSAttribute
from programs import program
from support import BACKSTOP, serving, until
from tool_support import client_context, dial, in_thread, read_to_eof, server_context, settle

from loopgroup import PeerError
from loopgroup.codecs import LengthFieldDecoder, LineDecoder, TextCodec

pytestmark = pytest.mark.anyio

SERVER_TLS = server_context("127.0.0.1")


def lines(channel):
    channel.pipeline.add_last(LineDecoder(1000), TextCodec())


@contextlib.asynccontextmanager
async def mail_server(group):
    """Give the server, and a list of its commands, each with whether it came over TLS."""

    async def session(client):
        await client.send("220 ready\r\n")
        async for line in client:
            verb = line.partition(" ")[0].upper()
            heard.append((verb, client.channel.extra(TLSAttribute.cipher, None) is not None))
            if verb == "STARTTLS":
                await client.send("220 go ahead\r\n")
                await client.channel.start_tls(SERVER_TLS, server_side=True)
            elif verb == "QUIT":
                return await client.send("221 bye\r\n")
            else:
                await client.send("250-ours\r\n250 STARTTLS\r\n")

    heard = []
    async with serving(group.serve_tcp, session, initializer=lines, messages=True) as server:
        yield server, heard


UPGRADED = [("EHLO", False), ("STARTTLS", False), ("NOOP", True), ("QUIT", True)]


async def test_smtplib_upgrades(group):
    async with mail_server(group) as (server, heard):
        with smtplib.SMTP("127.0.0.1", server.port, "client.test", BACKSTOP) as smtp:
            smtp.starttls(context=client_context())
            assert smtp.noop()[0] == 250
    assert heard == UPGRADED


@pytest.mark.needs("openssl")
async def test_openssl_upgrades(group):
    async with mail_server(group) as (server, heard):
        command = [program("openssl"), "s_client", "-quiet", "-starttls", "smtp"]
        command += ["-connect", f"127.0.0.1:{server.port}"]
        run = subprocess.run(command, input=b"NOOP\nQUIT\n", capture_output=True, timeout=BACKSTOP)
    assert run.stdout.endswith(b"221 bye\r\n") and heard == UPGRADED


@pytest.mark.parametrize("injected", [b"RSET\r\n", b"RSET", b"RSET\r\nRSET\r\nRS"])
async def test_plaintext_behind_the_command_never_reaches_the_server(group, injected):
    async with mail_server(group) as (server, heard):
        with dial(server.port) as sock, sock.makefile("rb") as replies:
            sock.sendall(b"STARTTLS\r\n" + injected)
            assert [replies.readline()[:3] for _ in range(2)] == [b"220", b"220"]
            with (
                contextlib.suppress(OSError),
                client_context().wrap_socket(sock.dup(), server_hostname="127.0.0.1") as tls,
            ):
                tls.settimeout(BACKSTOP)
                tls.sendall(b"QUIT\r\n")
                read_to_eof(tls)
        await until(lambda: not server.statistics().connections)
    assert heard in ([("STARTTLS", False)], [("STARTTLS", False), ("QUIT", True)])


@pytest.mark.parametrize("cut", range(1, 7))
async def test_the_first_bytes_of_a_hello_are_not_taken_for_a_length(loop, cut):
    def initializer(channel):
        channel.pipeline.add_last(LengthFieldDecoder(99, width=2, strip=2))
        channel.messages()

    hello = ssl.MemoryBIO()
    client = client_context().wrap_bio(ssl.MemoryBIO(), hello, server_hostname="127.0.0.1")
    with pytest.raises(ssl.SSLWantReadError):
        client.do_handshake()
    ours, theirs = socket.socketpair()
    with theirs:
        channel = await loop.register(ours, initializer)
        theirs.settimeout(BACKSTOP)
        theirs.sendall(b"\0\3TLS" + hello.read(cut))
        assert await channel.messages().receive() == b"TLS"
        starting = loop.submit(channel.start_tls, SERVER_TLS, server_side=True)
        settle(loop)
        theirs.sendall(hello.read())
        assert theirs.recv(2) == b"\x16\3"  # The server's own hello.
    with pytest.raises(OSError):  # Since the client leaves it at that.
        await starting


async def test_a_client_that_never_says_hello_is_a_peer_error(group):
    ours, theirs = socket.socketpair()
    with theirs:
        channel = await group.register(ours)
        with pytest.raises(PeerError, match="handshake took more than") as raised:
            await channel.start_tls(SERVER_TLS, server_side=True, handshake_timeout=0.001)
    assert isinstance(raised.value, TimeoutError) and not channel.is_open


@pytest.mark.parametrize("injected", [b"", b"forged\r\n"])
async def test_a_client_upgrades_and_takes_no_plaintext_for_a_reply(group, injected):
    def serve():
        with contextlib.suppress(OSError), listener.accept()[0] as sock:
            sock.settimeout(BACKSTOP)
            assert sock.recv(10) == b"STARTTLS\r\n"
            sock.sendall(b"go\r\n" + injected)
            with SERVER_TLS.wrap_socket(sock, server_side=True) as tls:
                tls.sendall(b"secret\r\n")
                read_to_eof(tls)

    replies = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with (
            anyio.create_task_group() as tasks,
            await group.connect_tcp(*listener.getsockname(), initializer=lines, messages=True) as s,
        ):
            tasks.start_soon(in_thread, serve)
            await s.send("STARTTLS\r\n")
            assert await s.receive() == "go"
            with contextlib.suppress(Exception) if injected else contextlib.nullcontext():
                await s.channel.start_tls(
                    client_context(), server_side=False, server_hostname="127.0.0.1"
                )
                replies.append(await s.receive())
    assert replies == ["secret"] or (injected and not replies)
