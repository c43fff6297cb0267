"""What macOS does differently, acted out here."""

import errno
import socket

import anyio
import pytest
from support import BACKSTOP, echo, serving

pytestmark = pytest.mark.anyio


async def test_a_live_unix_socket_with_a_full_backlog_is_not_replaced(group, tmp_path, monkeypatch):
    def connect_ex(sock, address):
        code = socket.SocketType.connect_ex(sock, address)
        return errno.ECONNREFUSED if code == errno.EAGAIN else code

    monkeypatch.setattr(socket.socket, "connect_ex", connect_ex)
    path = tmp_path / "s"
    with socket.socket(socket.AF_UNIX) as busy, socket.socket(socket.AF_UNIX) as waiting:
        busy.bind(str(path))
        busy.listen(0)
        waiting.connect(str(path))
        with pytest.raises(OSError, match="stop whatever is using it"), anyio.fail_after(BACKSTOP):
            await group.serve_unix(echo, path)
        assert path.is_socket()


async def test_a_socket_is_served_where_so_acceptconn_fails(group):
    class Secretive(socket.socket):
        def getsockopt(self, level, option):
            if (level, option) == (socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                raise OSError(errno.ENOPROTOOPT, "Protocol not available")
            return super().getsockopt(level, option)

    with Secretive() as sock:
        sock.bind(("127.0.0.1", 0))
        async with (
            serving(group.serve_socket, echo, sock) as server,
            await group.connect_tcp("127.0.0.1", server.port) as stream,
        ):
            await stream.send(b"x")
            assert await stream.receive() == b"x"
