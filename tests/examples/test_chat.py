import contextlib
import socket

from example_servers import connect, listening


def test_chat_crosses_loops_and_drops_a_client_that_stops_reading():
    with listening("chat.py") as (_, port), contextlib.ExitStack() as stack:

        def join(name):
            sock = stack.enter_context(connect(port))
            lines = stack.enter_context(sock.makefile("rb"))
            sock.sendall(name + b"\n")
            assert lines.readline() == b"* %b joined\n" % name
            return sock, lines

        deaf, _ = join(b"deaf")
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        ann, _ = join(b"ann")
        _, heard = join(b"bob")
        ann.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        notices = []
        for number in range(1000):
            said = b"%d" % number + b"." * 4000 + b"\n"
            ann.sendall(said * 10)
            for _ in range(10):
                while (line := heard.readline()).startswith(b"*"):
                    notices.append(line)
                assert line == b"ann: " + said
            if notices:
                break
        assert notices == [b"* deaf left\n"]
