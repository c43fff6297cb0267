"""Our loop under uvicorn's own command, and under gunicorn."""

import json
import signal
import sys

from processes import ROOT, Process, get
from servers import SITES
from support import block_until

CONFIG = ROOT / "deploy" / "gunicorn.conf.py"


def served_by(port):
    pid, loop_module = json.loads(get(port))
    assert loop_module.startswith("loopgroup.")
    return pid


def test_uvicorn_on_our_loop():
    flags = ["--port=0", "--loop=loopgroup:new_event_loop"]
    with Process([sys.executable, "-m", "uvicorn", "whereabouts:app", *flags], cwd=SITES) as server:
        assert served_by(int(server.expect(r"running on http://\S+:(\d+)")[1])) == server.pid
        server.send_signal(signal.SIGINT)
        assert server.finish() == 0


def test_gunicorn_with_a_uvicorn_worker_on_our_loop_serves_restarts_and_stops():
    assert CONFIG.read_text() in (ROOT / "docs" / "asgi.md").read_text()
    flags = ["--config", CONFIG, "--bind=127.0.0.1:0", "--preload", "--no-control-socket"]
    command = [sys.executable, "-m", "gunicorn", "whereabouts:app", *flags]
    with Process(command, cwd=SITES) as server:
        try:
            port = int(server.expect(r"Listening at: http://\S+:(\d+)")[1])
            first = served_by(port)
            server.send_signal(signal.SIGHUP)
            server.expect(rf"Finished server process \[{first}\]")
            block_until(lambda: served_by(port) != first)
        finally:
            server.terminate()
        assert server.finish() == 0
    assert "Traceback" not in server.output
