import socket
import ssl
import subprocess
import sys

import pytest
from support import echo, serving
from tool_support import client_context, server_context

pytestmark = pytest.mark.anyio


@pytest.fixture
def looked_up(monkeypatch):
    """Every name is loopback. It notes them as the system's resolver would be given them."""
    names, real = [], socket.getaddrinfo

    def getaddrinfo(host, port, family=0, type=0, proto=0, flags=0):
        if not flags & socket.AI_NUMERICHOST:
            names.append(host.encode("idna"))
            host = "127.0.0.1"
        return real(host, port, family, type, proto, flags | socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return names


@pytest.mark.parametrize("name", ["faß.test", "Faß\N{IDEOGRAPHIC FULL STOP}TEST"])
async def test_names_are_resolved_and_verified_by_idna_2008(group, looked_up, name):
    tls = server_context("xn--fa-hia.test")
    async with serving(group.serve_tcp, echo, host=name, tls=tls) as server:
        await (await group.connect_tcp(name, server.port, tls=client_context())).aclose()
    await (await group.open_udp(host=name)).aclose()
    assert looked_up == [b"xn--fa-hia.test"] * 3


async def test_the_certificate_of_the_idna_2003_spelling_is_refused(group, tmp_path):
    async with serving(group.serve_unix, echo, tmp_path / "s", tls=server_context("fass.test")):
        with pytest.raises(ssl.SSLCertVerificationError, match="xn--fa-hia"):
            await group.connect_unix(
                tmp_path / "s", tls=client_context(), server_hostname="faß.test"
            )


async def test_an_invalid_name_is_refused_and_an_ascii_one_is_left_alone(group, looked_up):
    async with serving(group.serve_tcp, echo) as server:
        with pytest.raises(ValueError, match="not a valid host name"):
            await group.connect_tcp("a\N{ZERO WIDTH JOINER}b.test", server.port)
        await (await group.connect_tcp("my_db.test", server.port)).aclose()
    assert looked_up == [b"my_db.test"]


def test_importing_on_windows_fails_with_one_sentence():
    program = "import sys; sys.platform = 'win32'; import loopgroup"
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert errors.count("Traceback") == 1
    assert errors.splitlines()[-1].startswith("ImportError: loopgroup does not run on Windows")
