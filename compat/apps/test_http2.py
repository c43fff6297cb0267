"""HTTP/2 through a drain. The client speaks in frames, since h2's refuses any after a GOAWAY."""

import signal
import socket
import ssl

import hpack
import pytest
import trustme
from hyperframe.frame import DataFrame, Frame, GoAwayFrame, HeadersFrame, SettingsFrame
from processes import family
from support import BACKSTOP


class Client:
    def __init__(self, sock):
        self._sock, self._input = sock, sock.makefile("rb")
        self._encoder, self._decoder = hpack.Encoder(), hpack.Decoder()
        self.statuses = {}
        sock.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + SettingsFrame().serialize())

    def begin_upload(self, stream):
        fields = {":method": "POST", ":scheme": "http", ":authority": "a", ":path": "/upload"}
        frame = HeadersFrame(stream, self._encoder.encode(fields), flags=["END_HEADERS"])
        self._sock.sendall(frame.serialize())

    def end_upload(self, stream):
        self._sock.sendall(DataFrame(stream, b"x", flags=["END_STREAM"]).serialize())

    def frames(self):
        while head := self._input.read(9):
            frame, length = Frame.parse_frame_header(memoryview(head))
            frame.parse_body(memoryview(self._input.read(length)))
            if isinstance(frame, HeadersFrame):
                self.statuses[frame.stream_id] = dict(self._decoder.decode(frame.data))[":status"]
            yield frame
        self._input.close()


@pytest.mark.parametrize(
    ("flags", "number", "is_tls"),
    [
        ([], signal.SIGTERM, False),
        ([], signal.SIGTERM, True),
        (["--workers", 1, "--timeout-keep-alive", 2], signal.SIGHUP, False),
    ],
)
def test_open_streams_finish_after_the_client_is_told_to_go_away(tmp_path, flags, number, is_tls):
    authority, pem, context = trustme.CA(), tmp_path / "server.pem", ssl.create_default_context()
    if is_tls:
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        authority.configure_trust(context)
        context.set_alpn_protocols(["h2"])
        flags = ["--ssl-certfile", pem]
    with family("asgi_apps:app", "--http", "zttp", "--http2", *flags) as server:
        sock = socket.create_connection(("127.0.0.1", server.port()), BACKSTOP)
        with context.wrap_socket(sock, server_hostname="127.0.0.1") if is_tls else sock as sock:
            client = Client(sock)
            for stream in (1, 3):
                client.begin_upload(stream)
            server.expect("(?s)reading.*reading")
            server.send_signal(number)
            frames = client.frames()
            notice = next(frame for frame in frames if isinstance(frame, GoAwayFrame))
            assert notice.error_code == 0 and notice.last_stream_id >= 3
            for stream in (1, 3):
                client.end_upload(stream)
            ended = {frame.stream_id for frame in frames if "END_STREAM" in frame.flags}
        assert ended == {1, 3} and client.statuses == {1: "200", 3: "200"}
        if number is signal.SIGHUP:
            server.terminate()
        assert server.finish() == 0
    assert "WARNING" not in server.output and "ERROR" not in server.output
