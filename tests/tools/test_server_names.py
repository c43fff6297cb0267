import contextlib
import logging
import ssl
import subprocess

import pytest
from anyio.streams.tls import TLSAttribute
from programs import program
from support import BACKSTOP, echo, serving, until
from tool_support import AUTHORITY, client_context, dial, is_cut_off, server_context, settle

pytestmark = pytest.mark.anyio

CONTEXTS = {
    "A.test": server_context("a.test"),
    "*.b.test": server_context("*.b.test"),
    "own.b.test": server_context("own.b.test"),
    "faß.test": server_context("xn--fa-hia.test"),
}


def s_client(server, name):
    command = [program("openssl"), "s_client", "-connect", f"127.0.0.1:{server.port}"]
    command += ["-noservername"] if name is None else ["-servername", name]
    run = subprocess.run(command, input=b"", capture_output=True, timeout=BACKSTOP)
    return (run.stdout + run.stderr).decode().replace(" = ", "=")


def client_hello(name):
    outgoing = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        client_context().wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()[5:]


def record(body):
    return b"\x16\3\1" + len(body).to_bytes(2) + body


@pytest.mark.needs("openssl")
async def test_openssl_is_shown_the_certificate_for_its_name(group):
    tls = {**CONTEXTS, None: server_context("default.test")}
    async with serving(group.serve_tcp, echo, tls=tls) as server:
        for name, shown in {
            "a.test": "a.test",
            "a.TEST.": "a.test",
            "WWW.B.test": "*.b.test",
            "own.b.test": "own.b.test",
            "xn--fa-hia.test": "xn--fa-hia.test",
            "b.test": "default.test",
            "x.y.b.test": "default.test",
            ".b.test": "default.test",
            None: "default.test",
        }.items():
            assert f"CN={shown}\n" in s_client(server, name), name


@pytest.mark.needs("openssl")
async def test_with_no_default_an_unknown_name_or_none_gets_an_alert(group, caplog):
    caplog.set_level(logging.DEBUG, "loopgroup")
    async with serving(group.serve_tcp, echo, tls=CONTEXTS) as server:
        for name in ("c.test", None):
            assert "unrecognized name" in s_client(server, name)
        await until(lambda: server.statistics().peer_errors == 2)
        assert "asked for 'c.test'" in caplog.text and "gave no server name" in caplog.text
        assert "CN=a.test\n" in s_client(server, "a.test")


async def test_every_setting_of_the_chosen_context_holds(group):
    async def greet(stream):
        chosen.append(stream.extra(TLSAttribute.ssl_object).context)
        await stream.send(b"welcome")

    def visit(name, context):
        with dial(server.port) as sock, context.wrap_socket(sock, server_hostname=name) as tls:
            return tls.recv(7)

    chosen, strict, lax = [], server_context("strict.test"), server_context("lax.test")
    strict.verify_mode, strict.minimum_version = ssl.CERT_REQUIRED, ssl.TLSVersion.TLSv1_3
    AUTHORITY.configure_trust(strict)
    known = client_context()
    AUTHORITY.issue_cert("client.test").configure_cert(known)
    async with serving(group.serve_tcp, greet, tls={None: lax, "strict.test": strict}) as server:
        with pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"):
            visit("strict.test", client_context())
        assert visit("strict.test", known) == b"welcome"
        known.maximum_version = ssl.TLSVersion.TLSv1_2
        with pytest.raises(ssl.SSLError, match="PROTOCOL_VERSION"):
            visit("strict.test", known)
        assert visit("lax.test", known) == b"welcome"
    assert chosen == [strict, lax] and lax.sni_callback is None


async def test_a_hello_may_span_records_and_reads(make_group):
    hello = client_hello("a.test")
    data = b"".join(record(hello[start : start + 3]) for start in range(0, len(hello), 3))
    async with make_group(1) as group, serving(group.serve_tcp, echo, tls=CONTEXTS) as server:
        with dial(server.port) as sock:
            for start in range(0, len(data), 37):
                sock.sendall(data[start : start + 37])
                settle(group.loops[0])
            assert sock.recv(6)[::5] == b"\x16\2"  # A ServerHello.


async def test_a_bad_hello_costs_only_its_connection(group, caplog):
    caplog.set_level(logging.DEBUG, "loopgroup")
    hello = client_hello("a.test")
    cases = [
        (b"GET / HTTP/1.1\r\n", "not speaking TLS"),
        (record(hello.replace(b"a.test", b"\xff.test")), "malformed"),
        (record(b"\1\0\0\x50" + hello[4:0x54]), "malformed"),
        (record(b"\1\xff\xff\xff"), "longer than"),
        (record(b"") * 14_000, "longer than"),
    ]
    async with serving(group.serve_tcp, echo, tls=CONTEXTS, handshake_timeout=60) as server:
        for count, (data, cause) in enumerate(cases, 1):
            caplog.clear()
            with dial(server.port) as sock:
                sock.sendall(data)
                assert is_cut_off(sock)
            await until(lambda: server.statistics().peer_errors == count)  # noqa: B023
            assert cause in caplog.text


async def test_a_bad_mapping_is_refused_at_the_call(group):
    one, other = CONTEXTS["A.test"], CONTEXTS["*.b.test"]
    for error, complaint, tls in [
        (ValueError, "empty", {}),
        (ValueError, "cannot match", {"a*.test": one}),
        (ValueError, "None for the default", {"*": one}),
        (ValueError, "two contexts", {"a.test": one, "A.test": other}),
        (ValueError, "client's context", {"a.test": client_context()}),
        (TypeError, "SSLContext", {"a.test": "a.pem"}),
        (TypeError, "names or None", {b"a.test": one}),
    ]:
        with pytest.raises(error, match=complaint):
            await group.serve_tcp(echo, tls=tls)
