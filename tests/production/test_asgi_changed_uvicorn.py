"""A release of uvicorn that drops a name costs one feature and one line of the log."""

import sys

import pytest
from processes import Process, ask, connect

PROGRAM = """
import sys, uvicorn.importer, uvicorn.server, uvicorn.supervisors
from uvicorn.protocols.http.h11_impl import H11Protocol

def drop(cls, method, name):
    original = getattr(cls, method)
    setattr(cls, method, lambda self: (original(self), delattr(self, name))[0])

{}
from loopgroup._cli.main import main
sys.exit(main(["asgi", "asgi_apps:app", "--port=0", "--loops=2", "--http=h11", *sys.argv[1:]]))
"""


def serving_after(change, *flags):
    return Process([sys.executable, "-c", PROGRAM.format(change), *flags])


@pytest.mark.parametrize(
    "change",
    [
        "del uvicorn.supervisors.ChangeReload",
        "del H11Protocol.retire",
        "drop(uvicorn.Config, 'load', 'encoded_headers')",
    ],
)
def test_the_app_is_served_and_drained(change):
    with serving_after(change) as process:
        port = process.port()
        with connect(port) as silent, connect(port) as one, connect(port) as two:
            silent.connect()
            assert ask(one) and ask(two)
            process.terminate()
            assert process.finish() == 0
    assert process.output.count("has changed a private name") == 1, process.output
    assert "Traceback" not in process.output


@pytest.mark.parametrize(
    ("change", "flags", "loss"),
    [
        ("del uvicorn.supervisors.ChangeReload", ["--reload"], "--reload cannot be used"),
        ("del uvicorn.importer.import_from_string", [], "an app cannot be named by a string"),
        ("drop(uvicorn.server.ServerState, '__init__', 'tasks')", [], "ASGI apps cannot be served"),
    ],
)
def test_the_feature_that_needs_the_name_says_what_to_do(change, flags, loss):
    with serving_after(change, *flags) as process:
        assert process.finish() == 1
    last = process.output.splitlines()[-1]
    assert last.startswith(f"loopgroup: {loss}") and last.endswith("install an earlier one"), last
