import contextlib
import os
import signal

import pytest
from example_servers import connect, listening
from support import BACKSTOP
from websockets.exceptions import ConnectionClosed
from websockets.sync import client


def visit(port, name):
    return client.connect(f"ws://127.0.0.1/{name}", sock=connect(port), max_queue=None)


def wait_for_total(websocket, total):
    assert any(int(websocket.recv(BACKSTOP)) == total for _ in range(200))


def close_code(websocket):
    with pytest.raises(ConnectionClosed) as closed:
        for _ in range(200):
            websocket.recv(BACKSTOP)
    return closed.value.rcvd.code


def test_clicks_from_both_loops_add_up_and_sigterm_saves_them(tmp_path):
    names = ["a", "b", "c", "d"]
    (tmp_path / "a").write_text("1000")
    with listening("rooms.py", tmp_path) as (process, port), contextlib.ExitStack() as stack:
        # Connections take turns over the loops, so each room has a visitor on both.
        visitors = [(n, stack.enter_context(visit(port, n))) for n in names for _ in range(2)]
        for _, websocket in visitors * 50:
            websocket.send("click")
        for name, websocket in visitors:
            wait_for_total(websocket, 1100 if name == "a" else 100)
        visitors[-1][1].send("one that no tick has told of")
        process.send_signal(signal.SIGTERM)
        assert {close_code(websocket) for _, websocket in visitors} == {1001}
        process.wait(BACKSTOP)
    saved = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert saved == {"a": "1100", "b": "100", "c": "100", "d": "101"}


def test_a_room_is_loaded_once_however_many_ask_or_give_up(tmp_path):
    os.mkfifo(tmp_path / "slow")  # Reading it waits until the test writes.
    with listening("rooms.py", tmp_path, "--patience", "0.5") as (process, port):
        with visit(port, "slow") as first, visit(port, "slow") as second:
            assert close_code(first) == close_code(second) == 1013
        (tmp_path / "slow").write_text("7")
        with visit(port, "slow") as third, visit(port, "slow") as fourth:
            wait_for_total(third, 7)
            wait_for_total(fourth, 7)
        with visit(port, "not/a/name") as stranger:
            assert close_code(stranger) == 1008
        process.send_signal(signal.SIGTERM)
        assert process.stdout.read() == "loading slow\n"
        process.wait(BACKSTOP)
