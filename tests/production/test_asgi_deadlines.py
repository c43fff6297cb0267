"""Whatever the app does, the command ends soon after its limit, and no sooner than it must."""

import sys

import pytest
from processes import Process, connect
from support import BACKSTOP

# The command with its fixed limits shortened.
PROGRAM = """
import sys
from loopgroup._cli import process
from loopgroup._cli.main import main
from loopgroup.asgi import _worker
process._LEAST_SHUTDOWN = _worker._CLEAN_UP = 0.1
{}
sys.exit(main(["asgi", "--port=0", *sys.argv[1:]]))
"""


def hurried(app, limit, *flags, change=""):
    command = [sys.executable, "-c", PROGRAM.format(change), app, *flags]
    return Process([*command, f"--timeout-graceful-shutdown={limit}"])


@pytest.mark.parametrize("path", ["/wait-in-finally", "/wait-for-ever", "/wait-in-thread"])
def test_a_request_that_will_not_end_holds_neither_the_lifespan_nor_the_exit(path):
    change = "process._LEAST_SHUTDOWN, process._LEFTOVERS = 60, 0.5"
    with (
        hurried("process_apps:says_goodbye", 0.1, change=change) as server,
        connect(server.port()) as client,
    ):
        client.request("GET", path)
        server.expect("waiting")
        server.terminate()
        assert server.wait(BACKSTOP) == 0
        server.expect("lifespan shut down")


@pytest.mark.parametrize("loops", [1, 2])
def test_a_loop_that_is_blocked_past_the_limit_ends_the_process(loops):
    with (
        hurried("process_apps:app", 0.1, f"--loops={loops}", change="process._BLOCKED = 0.1") as p,
        connect(p.port()) as client,
    ):
        client.request("GET", "/block")
        p.expect("blocking")
        p.terminate()
        assert p.wait(BACKSTOP) == 1
        p.expect(r"(?s)a loop is blocked.*time\.sleep\(30\)")


def test_a_lifespan_that_blocks_its_loop_past_the_limit_ends_the_process():
    with hurried("process_apps:blocks_at_shutdown", 0.1, change="process._BLOCKED = 1") as server:
        server.port()
        server.terminate()
        assert server.wait(BACKSTOP) == 1
        server.expect("a lifespan is blocking its loop")


@pytest.mark.parametrize(("limit", "status"), [(60, 0), (0, 1)])
def test_the_graceful_timeout_lengthens_the_limit_on_a_lifespans_shutdown(limit, status):
    with hurried("asgi_apps:shuts_down_slowly", limit) as server:
        server.port()
        server.terminate()
        assert server.finish() == status
    assert ("did not shut down" in server.output) == bool(status)


STUCK = """
import asyncio, threading, time
from process_apps import make, say

def in_pool():
    asyncio.get_running_loop().run_in_executor(None, time.sleep, 60)

def in_thread():
    threading.Thread(target=time.sleep, args=[60], daemon=False).start()

def fails_to_load():
    in_pool()
    raise OSError("no database")

def failing_after(begin):
    async def app(scope, receive, send):
        begin()
        await send({"type": "lifespan.startup.failed", "message": "no database"})
    return app

fails_with_pool, fails_with_thread = failing_after(in_pool), failing_after(in_thread)
blocks = make(None, lambda: (say("starting"), time.sleep(60)))

async def waits_for_pool(scope, receive, send):
    in_pool()
    say("starting")
    await asyncio.Event().wait()
"""


@pytest.fixture
def stuck(tmp_path):
    (tmp_path / "stuck.py").write_text(STUCK)
    change = "process._LEFTOVERS, process._BLOCKED = 0.1, 1"
    return lambda app, *flags: hurried(
        f"stuck:{app}", 0.1, f"--app-dir={tmp_path}", *flags, change=change
    )


@pytest.mark.parametrize(
    "arguments", ["fails_with_pool", "fails_with_thread", "fails_to_load --factory"]
)
def test_a_failed_start_is_reported_and_ends_whatever_it_left_running(stuck, arguments):
    with stuck(*arguments.split()) as server:
        assert server.wait(BACKSTOP) == 1
        server.expect("no database")


@pytest.mark.parametrize(
    ("app", "status", "cause"),
    [("blocks", 1, "a lifespan is blocking"), ("waits_for_pool", 0, "left tasks or threads")],
)
def test_a_start_up_that_a_signal_cannot_cancel_is_given_up(stuck, app, status, cause):
    with stuck(app) as server:
        server.expect("starting")
        server.terminate()
        assert server.wait(BACKSTOP) == status
        server.expect(cause)
