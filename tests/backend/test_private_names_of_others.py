"""If one of these fails, a new release has moved a name: adapt the file in `_compat/`."""

import asyncio
import inspect
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from borrowed_names import missing_names

from loopgroup import _anyio_private, _compat
from loopgroup._aio import private

FILES = sorted(Path(_compat.__file__).parent.glob("[!_]*.py"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_the_dependency_has_every_name_that_its_file_uses(path):
    assert missing_names(path) == []


def test_no_probe_fails():
    """It also finds a name that is still in the dependency, but in another place."""
    modules = ", ".join(f"loopgroup._compat.{path.stem}" for path in FILES)
    program = f"""
import {modules}
for library in ("asyncio", "trio"):
    with loopgroup.EventLoopGroup(1, library=library) as group:
        group.submit(int).result()
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")


STALE = """
import asyncio
from asyncio import _get_running_loop, _gone_import

def probe(owner, name):
    return getattr(owner, name, None)

class Loop(asyncio.SelectorEventLoop):
    def _run_once(self):
        self._ours = self._ready, self._gone_field, self._selector.gone_public_field
        probe(self._ours, "gone_probed")

    def _gone_hook(self):
        return self._future_name  # Since Python 3.99

    def _write_to_self(self):
        # Before Python 3.11, it was there.
        return self._past_name

HOOKS = ["_add_reader", "_gone_string"]  # Since Python 3.11
"""


def test_each_way_of_using_a_name_is_checked(tmp_path):
    path = tmp_path / "asyncio.py"
    path.write_text(STALE)
    assert {each.split()[1] for each in missing_names(path)} == {
        *("_gone_import", "_gone_field", "gone_public_field", "gone_probed"),
        *("_gone_hook", "_gone_string"),
    }


def test_asyncios_private_methods_take_the_arguments_that_ours_do():
    moved = []
    for name in ("_make_socket_transport", "_add_reader", "_add_writer"):
        stock = inspect.signature(getattr(asyncio.SelectorEventLoop, name)).parameters
        ours = inspect.signature(getattr(private.AsyncioLoop, name)).parameters
        moved += [f"{name}({parameter})" for parameter in stock if parameter not in ours]
    takes_transport = "transport" in inspect.signature(asyncio.Server._attach).parameters
    if takes_transport != (sys.version_info >= (3, 13)):
        moved.append("Server._attach(transport)")
    assert not moved, f"asyncio has moved {moved}: adapt {private.__name__}"


def test_anyios_private_names_have_not_moved():
    advice = f"anyio has changed: adapt {_anyio_private.__name__}"

    class Marker:
        @staticmethod
        def run(func, args, kwargs, options):
            return "marker"

    bases = []
    assert _anyio_private.register_backend("marker", lambda b: bases.append(b) or Marker), advice
    try:
        assert anyio.run(None, backend="marker") == "marker", advice
    finally:
        del anyio._core._eventloop.loaded_backends["marker"]
    assert list(inspect.signature(bases[0].run).parameters) == list(
        inspect.signature(Marker.run).parameters
    ), advice
    assert list(inspect.signature(bases[0].create_test_runner).parameters) == ["options"], advice
    assert _anyio_private.backend_module("asyncio") == bases[0].__module__, advice

    async def catch_cancellation():
        with anyio.CancelScope() as scope:
            scope.cancel()
            try:
                await anyio.sleep_forever()
            except asyncio.CancelledError as error:
                return error

    assert _anyio_private.is_scope_cancellation(anyio.run(catch_cancellation)), advice
