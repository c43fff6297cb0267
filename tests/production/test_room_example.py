import contextlib
import json
import socket

import pytest
from processes import ROOT, asgi, get
from support import BACKSTOP, block_until
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect


def hear(member):
    return json.loads(member.recv(BACKSTOP))


def close_code(member):
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            member.recv(BACKSTOP)
    return closed.value.rcvd.code


@pytest.fixture
def room():
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        # Connections inherit it, so the kernel hides little of a member's slowness.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
        flags = ["--app-dir", "examples", "--loops", 2, "--fd", listener.fileno()]
        process = asgi("fastapi_room:app", *flags, cwd=ROOT, pass_fds=[listener.fileno()])
        port = stack.enter_context(process).port()

        def join(name):
            sock = socket.create_connection(("127.0.0.1", port))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
            url = f"ws://127.0.0.1:{port}/room/{name}"
            member = stack.enter_context(connect(url, sock=sock, compression=None, max_queue=1))
            return member, hear(member)["loop"]

        yield process, join, lambda: json.loads(get(port))["members"]
        process.terminate()
        assert process.finish() == 0
    assert "Traceback" not in process.output


def test_the_room_spans_loops_and_a_drain_closes_websockets_with_1012(room):
    process, join, census = room
    (ada, ada_loop), (bob, bob_loop) = join("ada"), join("bob")
    assert {ada_loop, bob_loop} == {0, 1}
    for name, speaker in [("ada", ada), ("bob", bob)]:
        speaker.send("hello")
        assert hear(ada) == hear(bob) == {"from": name, "text": "hello"}
    for message, code in [(b"binary", 1003), ("x" * 4097, 1009)]:
        eve, _ = join("eve")
        eve.send(message)
        assert close_code(eve) == code
    assert census() == [1, 1]
    process.terminate()
    assert close_code(ada) == close_code(bob) == 1012
    assert process.wait(BACKSTOP) == 0


def test_a_slow_member_is_dropped_and_stalls_nobody(room):
    _, join, census = room
    (ada, _), (slow, _) = join("ada"), join("slow")
    for number in range(400):
        ada.send(f"{number:4000}")
        assert int(hear(ada)["text"]) == number
    block_until(lambda: census() == [1, 0])
    assert close_code(slow) == 1013
