"""--app-per-loop, on a package that imports itself in every usual way."""

import json
import sys
import textwrap

import pytest
from processes import asgi, get

FILES = {
    "site_/__init__.py": "from . import main",
    "site_/db.py": """
        import asyncio, dataclasses
        from site_ import cycle

        loop = asyncio.get_running_loop()

        @dataclasses.dataclass
        class Row:
            parent: "Row | None" = None
    """,
    "site_/cycle.py": "from site_ import db",
    "site_/late.py": "from .db import *",
    "site_/plugins/found.py": "import site_.db as db",
    "beside.py": "from site_.db import loop",
    "site-packages/library.py": "users = []",
    "site_/main.py": """
        import asyncio, contextlib, gettext, importlib, json, pickle, sys, typing
        import anyio, library, loopgroup
        from process_apps import respond
        from . import db

        gettext.install("site")
        library.users.append(db)

        @contextlib.asynccontextmanager
        async def open_counter():
            yield []

        def look():
            import beside, site_.late
            from site_.cycle import db as cyclic
            from loopgroup import prometheus

            return [
                site_.late.loop is beside.loop is db.loop,
                cyclic is db is site_.db,
                importlib.import_module("site_.plugins.found").db is db,
                sys.modules[__name__].db is db,
                type(pickle.loads(pickle.dumps(db.Row()))) is db.Row,
                typing.get_type_hints(db.Row)["parent"] == db.Row | None,
                _("built in") == "built in",
                prometheus is loopgroup.prometheus,
            ]

        async def app(scope, receive, send):
            if scope["type"] == "lifespan":
                await receive()
                async with loopgroup.asgi.once(open_counter) as scope["state"]["seen"]:
                    await send({"type": "lifespan.startup.complete"})
                    await receive()
                return await send({"type": "lifespan.shutdown.complete"})
            scope["state"]["seen"].append(None)
            checks = await anyio.to_thread.run_sync(look) if "thread" in scope["path"] else look()
            checks.append(bool(await anyio.to_thread.run_sync(pickle.dumps, db.Row())))
            checks.append(db.loop is asyncio.get_running_loop())
            answer = [library.users.index(db), len(scope["state"]["seen"]), checks]
            await respond(send, json.dumps(answer))
    """,
    "pooled.py": """
        import asyncio, concurrent.futures, enum
        from process_apps import make

        Colour = enum.Enum("Colour", "RED")

        def echo(value):
            return value

        async def answer(path):
            with concurrent.futures.ProcessPoolExecutor(1) as pool:
                return await asyncio.wrap_future(pool.submit(echo, Colour.RED)) is Colour.RED

        app = make(answer)
    """,
    "registers.py": "import prometheus_client\nprometheus_client.Counter('jobs', 'Jobs.')\n"
    "from process_apps import app",
}


@pytest.fixture
def serve(tmp_path):
    for name, source in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source))
    flags = ["--app-dir", tmp_path, "--port", 0, "--loops", 2, "--app-per-loop"]
    env = {"PYTHONPATH": str(tmp_path / "site-packages"), "PYTHON_THREAD_INHERIT_CONTEXT": "1"}
    return lambda app: asgi(app, *flags, env=env)


def test_each_loop_has_its_own_modules_however_they_are_found_and_shares_libraries(serve):
    with serve("site_.main:app") as process:
        for number, path in enumerate(["/", "/thread", "/thread", "/"]):
            copy, seen, checks = json.loads(get(process.port(), path=path))
            assert (copy, seen, checks) == (number % 2, number + 1, [True] * 10)
        process.terminate()
        assert process.finish() == 0
    assert "WARNING" not in process.output


@pytest.mark.skipif(sys.version_info < (3, 14), reason="threads cannot inherit a context")
def test_a_process_pool_takes_and_returns_the_objects_of_the_copy_that_uses_it(serve):
    with serve("pooled:app") as process:
        assert [get(process.port()) for _ in range(2)] == ["True", "True"]
        process.terminate()
        assert process.finish() == 0


def test_a_second_copy_that_clashes_in_a_librarys_registry_is_explained(serve):
    with serve("registers:app") as process:
        assert process.finish() == 1
    assert "Duplicated timeseries" in process.output
    assert "move that step into loopgroup.asgi.once()" in process.output


def test_an_app_outside_the_folder_is_said_to_be_shared(serve):
    with serve("process_apps:app") as process:
        process.port()
    assert "the loops share process_apps" in process.output
