"""What apps, libraries and operators have come to expect of uvicorn's process."""

import json
import os
import socket
import stat

import pytest
from processes import asgi, ask, connect, get
from support import BACKSTOP

from loopgroup._group.sizing import gil_is_on

FINDS_THE_SERVER = """
import gc, uvicorn
from process_apps import make

def find():
    global server
    (server,) = [each for each in gc.get_objects() if issubclass(type(each), uvicorn.Server)]
    assert server.config.loaded_app.app is app and server.config.app == "finder:app"
    assert not server.started

async def answer(path):
    server.should_exit = True
    return server.started

app = make(answer, find)
"""


@pytest.mark.parametrize("loops", [1, 2])
def test_a_library_can_find_the_server_by_its_app_and_stop_it(tmp_path, loops):
    (tmp_path / "finder.py").write_text(FINDS_THE_SERVER)
    with asgi("finder:app", "--app-dir", tmp_path, "--port", 0, "--loops", loops) as server:
        assert get(server.port()) == "True"
        assert server.finish() == 0


@pytest.mark.parametrize("loops", [1, 2])
def test_a_signal_handler_from_the_apps_import_runs_after_the_drain(tmp_path, loops):
    (tmp_path / "handles.py").write_text(
        "import signal\nfrom process_apps import say, says_goodbye\n"
        "signal.signal(signal.SIGTERM, lambda *_: say('its own handler'))"
    )
    flags = ["--app-dir", tmp_path, "--port", 0, "--loops", loops]
    with asgi("handles:says_goodbye", *flags) as server:
        server.port()
        server.terminate()
        assert server.expect("its own handler|lifespan shut down")[0] == "lifespan shut down"
        assert server.finish() == 0
    assert server.output.count("its own handler") == 1


def test_a_factorys_app_is_not_taken_for_another_factory(tmp_path):
    (tmp_path / "wraps.py").write_text(
        "from process_apps import app\n"
        "def make():\n    async def wrapper(*args): await app(*args)\n    return wrapper"
    )
    with asgi("wraps:make", "--factory", "--app-dir", tmp_path, "--port", 0) as server:
        assert get(server.port()) == str(server.pid)


@pytest.mark.parametrize(("before", "after"), [(None, 0o666), (0o660, 0o660)])
def test_a_socket_file_keeps_its_mode(tmp_path, before, after):
    path = str(tmp_path / "s")
    if before is not None:
        with socket.socket(socket.AF_UNIX) as stale:
            stale.bind(path)
        os.chmod(path, before)
    with asgi("process_apps:app", "--uds", path) as server:
        server.expect("serving on")
        assert stat.S_IMODE(os.stat(path).st_mode) == after


@pytest.mark.parametrize(("flags", "is_told"), [([], not gil_is_on()), (["--loops", 1], False)])
def test_free_threaded_python_with_no_mode_has_one_loop_and_names_the_modes(flags, is_told):
    with asgi("process_apps:app", "--port", 0, *flags) as server:
        assert get(server.port(), path="/loops") == "1"
        server.terminate()
        assert server.finish() == 0
    assert server.output.count("--app-per-loop") == is_told


FAILING = """
import asyncio, json, logging
from process_apps import make

def connect_db():
    logging.getLogger("loopgroup").disabled = True  # As a migration's fileConfig() leaves it.
    json.loads("{")

async def reporting(scope, receive, send):
    try:
        await make(None, connect_db)(scope, receive, send)
    except ValueError:
        await send({"type": "lifespan.startup.failed"})
        raise

async def refusing(scope, receive, send):
    await send({"type": "lifespan.startup.failed", "message": "first\\nin connect_db"})

async def dying(scope, receive, send):
    await send({"type": "lifespan.startup.complete"})
    raise OSError("the pool has gone")

async def dying_later(scope, receive, send):
    await send({"type": "lifespan.startup.complete"})
    for _ in range(10):
        await asyncio.sleep(0)
    raise OSError("the pool has gone")
"""


@pytest.fixture
def failing(tmp_path):
    (tmp_path / "failing.py").write_text(FAILING)
    return lambda app, *flags: asgi(f"failing:{app}", "--port", 0, "--app-dir", tmp_path, *flags)


def test_a_failed_lifespan_is_one_line_with_the_place_in_the_app(failing, tmp_path):
    with failing("reporting") as server:
        assert server.finish() == 1
    (line,) = server.output.splitlines()
    assert "JSONDecodeError" in line and f"(at {tmp_path / 'failing.py'}:7)" in line


def test_a_failed_lifespan_has_its_traceback_at_the_debug_level(failing):
    with failing("reporting", "--log-level", "debug") as server:
        assert server.finish() == 1
    assert server.output.count("in connect_db") == 1


@pytest.mark.parametrize(
    ("app", "flags", "logged"),
    [
        ("reporting", [], ", in connect_db\n"),
        ("reporting", ["--workers", 1], ", in connect_db\n"),
        ("refusing", [], "first\nin connect_db\n"),
        ("absent", [], 'Attribute "absent" not found'),
    ],
)
def test_a_failure_reaches_the_handlers_of_a_log_config(failing, tmp_path, app, flags, logged):
    handlers = {"file": {"class": "logging.FileHandler", "filename": str(tmp_path / "log")}}
    settings = {"version": 1, "handlers": handlers, "root": {"handlers": ["file"]}}
    (tmp_path / "log.json").write_text(json.dumps(settings))
    with failing(app, "--log-config", tmp_path / "log.json", *flags) as server:
        assert server.finish() == 1
    assert logged in (tmp_path / "log").read_text()
    assert len(server.output.splitlines()) == 1


def test_a_lifespan_that_dies_after_its_start_up_is_logged_at_once(failing):
    with failing("dying", "--lifespan", "on") as server:
        server.expect("(?s)failed while it was serving.*the pool has gone")


def test_a_lifespan_that_dies_after_its_start_up_is_not_said_to_have_failed_to_start(failing):
    with failing("dying_later") as server:
        server.port()
        server.expect("failed while it was serving")
        server.terminate()
        assert server.finish() == 1
    assert "loopgroup: the app's lifespan failed on loopgroup-0: OSError" in server.output


EXITING = """
import asyncio, signal, sys
from process_apps import make, say

async def watchdog():
    sys.exit(7)

def leave(number, frame):
    if "remove" not in frame.f_code.co_name and frame.f_code.co_name != "__del__":
        sys.exit()
    signal.setitimer(signal.ITIMER_REAL, 0.01)  # Python drops what is raised in a finalizer.

async def answer(path):
    loop = asyncio.get_running_loop()
    if path == "task":
        loop.create_task(watchdog())
    elif path == "callback":
        loop.call_soon(sys.exit, "no licence")
    else:
        signal.signal(signal.SIGTERM, leave)
        signal.signal(signal.SIGALRM, leave)

app = make(answer, shutdown=lambda: say("lifespan shut down"))
"""


@pytest.mark.parametrize(
    ("place", "loops", "status"), [("task", 1, 7), ("callback", 2, 1), ("handler", 1, 0)]
)
def test_sys_exit_outside_a_request_ends_the_process_with_its_status(
    tmp_path, place, loops, status
):
    (tmp_path / "exiting.py").write_text(EXITING)
    flags = ["--app-dir", tmp_path, "--port", 0, "--loops", loops]
    with asgi("exiting:app", *flags) as server, connect(server.port()) as client:
        if place == "handler":
            ask(client, path="/handler")
            server.terminate()
        else:
            client.request("GET", f"/{place}")
        assert server.wait(BACKSTOP) == status
        server.expect("lifespan shut down")
