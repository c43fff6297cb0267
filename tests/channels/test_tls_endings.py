"""TLS where it meets a half-close, a lax peer, another thread, and a name with a final dot."""

import io
import ssl

import anyio
import pytest
from anyio.streams.tls import TLSAttribute
from channel_support import collect, in_thread, read_to_eof
from support import echo, serving
from tls_support import AUTHORITY, TlsPeer, client_context, server_context

pytestmark = pytest.mark.anyio


async def secured(loop, ours, theirs, context):
    channel, peer = await loop.register(ours), TlsPeer(theirs)
    with in_thread(peer.shake_hands):
        await channel.start_tls(context, server_side=True)
    return channel.stream(), peer


async def test_a_file_that_fails_after_the_peers_half_close_aborts(loop, ours, theirs):
    class Failing(io.BytesIO):
        def read(self, size):
            if self.tell():
                raise OSError("the disk has gone")
            return super().read(min(size, 100))

    stream, peer = await secured(loop, ours, theirs, server_context())
    peer.say_goodbye()
    assert await collect(stream) == b""
    with pytest.raises(OSError, match="disk"):
        await stream.send_file(Failing(bytes(200)))
    with anyio.fail_after(5):
        await stream.channel.close_future
    with pytest.raises((ssl.SSLEOFError, ConnectionResetError)):
        read_to_eof(peer)


@pytest.mark.skipif(
    not hasattr(ssl, "OP_IGNORE_UNEXPECTED_EOF")
    or client_context().options & ssl.OP_IGNORE_UNEXPECTED_EOF,
    reason="this Python has no such option, or sets it on every context",
)
async def test_a_context_may_accept_an_end_without_close_notify(loop, ours, theirs):
    context = server_context()
    context.options |= ssl.OP_IGNORE_UNEXPECTED_EOF
    stream, peer = await secured(loop, ours, theirs, context)
    peer.sendall(b"whole")
    theirs.shutdown(1)
    assert await collect(stream) == b"whole"


async def test_attributes_do_not_call_into_the_session(loop, ours, theirs):
    class Session(ssl.SSLObject):
        def __getattribute__(self, name):
            assert loop.in_loop() or name in ("server_side", "_sslobj", "__class__"), name
            return super().__getattribute__(name)

    context = server_context()
    context.sslobject_class = Session
    stream, _ = await secured(loop, ours, theirs, context)
    assert stream.extra(TLSAttribute.tls_version) == "TLSv1.3"
    assert stream.extra(TLSAttribute.peer_certificate) is None
    assert stream.extra(TLSAttribute.cipher)[1] == "TLSv1.3"


@pytest.mark.parametrize("how", ["connect_tcp", "start_tls"])
async def test_a_name_with_a_final_dot_verifies(group, how):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    AUTHORITY.issue_cert("a.test").configure_cert(context)
    name = {"server_hostname": "a.test."}
    async with serving(group.serve_tcp, echo, tls=context) as server:
        options = {"tls": client_context(), **name} if how == "connect_tcp" else {}
        async with await group.connect_tcp("127.0.0.1", server.port, **options) as stream:
            if how == "start_tls":
                await stream.channel.start_tls(client_context(), server_side=False, **name)
            await stream.send(b"hi")
            assert await stream.receive() == b"hi"
