"""`loopgroup.asgi.run`."""

import sys

import pytest
from processes import Process, connect, get

RUN = """
import pathlib, signal, sys, threading, time, loopgroup.asgi, process_apps
from loopgroup.asgi import run
if __name__ == "__main__":
    {}
    print("returned")
"""


def running(statements, tmp_path):
    (tmp_path / "program.py").write_text(RUN.format(statements))
    return Process([sys.executable, tmp_path / "program.py"], env={"PYTHONPATH": "."})


@pytest.mark.parametrize(
    ("arguments", "loops", "is_own_process"),
    [
        ("process_apps.app, workers=1, fd=None, limit_max_requests=None", "1", True),
        ("'process_apps:app', loops=2, loop='loopgroup:new_event_loop'", "2", True),
        ("'process_apps:app', workers=2", "1", False),
        ("'process_apps:app', reload=True, reload_dirs=sys.path[0]", "1", False),
    ],
)
def test_run_serves_until_a_signal_and_returns(tmp_path, arguments, loops, is_own_process):
    with running(f"run({arguments}, port=0)", tmp_path) as program:
        assert get(program.port(), path="/loops") == loops
        assert (get(program.port()) == str(program.pid)) == is_own_process
        program.terminate()
        assert program.finish() == 0
    assert program.output.endswith("returned\n")


def test_run_gives_each_loop_a_copy_of_a_module_beside_the_script(tmp_path):
    (tmp_path / "copied.py").write_text("from process_apps import app, say\nsay('imported')")
    with running("run('copied:app', port=0, loops=2, app_per_loop=True)", tmp_path) as program:
        program.port()
    assert program.output.count("imported") == 2


def test_run_leaves_the_callers_threads_and_signal_handlers_alone(tmp_path):
    statements = (
        "from loopgroup._cli import process; process._after = None; "
        "signal.signal(signal.SIGTERM, lambda *_: print('handled', flush=True)); "
        "run(process_apps.app, port=0); signal.raise_signal(signal.SIGTERM)"
    )
    with running(statements, tmp_path) as program:
        program.port()
        program.terminate()
        assert program.finish() == 0
    assert program.output.endswith("handled\nhandled\nreturned\n")


@pytest.mark.parametrize(("path", "status"), [("/crash", 1), ("/wait", 143)])
def test_a_caller_that_catches_the_exit_is_not_ended_later(tmp_path, path, status):
    statements = (
        "from loopgroup._cli import process; last_resorts = []\n"
        "    process._after = lambda _, end, status: last_resorts.append((end, status))\n"
        "    try: run(process_apps.app, port=0)\n"
        "    except SystemExit as ending: print('caught', ending.code, len(last_resorts))\n"
        "    for end, status in last_resorts: end(status)"
    )
    with running(statements, tmp_path) as program, connect(program.port()) as client:
        client.request("GET", path)
        if path == "/wait":
            for line in ("waiting", "draining"):
                program.expect(line)
                program.terminate()
        assert program.finish() == 0
    assert program.output.endswith(f"caught {status} 1\nreturned\n")


def test_run_takes_a_port_as_it_comes_from_the_environment(tmp_path):
    with running("run(process_apps.app, port='0')", tmp_path) as program:
        assert get(program.port()) == str(program.pid)


def test_a_second_run_has_its_own_log_level(tmp_path):
    statements = (
        "try: run('absent:app', port=0, log_level='critical')\n"
        "    except SystemExit: run('asgi_apps:fails_to_start', port=0, log_level='debug')"
    )
    with running(statements, tmp_path) as program:
        assert program.finish() == 1
    assert "Traceback" in program.output


def test_run_works_off_the_main_thread(tmp_path):
    statements = (
        "serve = lambda: run(process_apps.app, port=0, limit_max_requests=1); "
        "thread = threading.Thread(target=serve); thread.start(); thread.join()"
    )
    with running(statements, tmp_path) as program:
        assert get(program.port()) == str(program.pid)
        assert program.finish() == 0
    assert program.output.endswith("stopped\nreturned\n")


@pytest.mark.parametrize(
    ("statements", "cause"),
    [
        ("run('asgi_apps:fails_to_start', port=0)", "loopgroup: the app's lifespan startup failed"),
        ("run(process_apps.app, port=0, workers=2)", 'name it as "module:attribute"'),
        ("run(process_apps.app, port=0, app_per_loop=True)", "TypeError: app_per_loop imports"),
        ("run(process_apps.app, prot=0)", "TypeError: prot is an option of neither"),
        ("run(process_apps.app, port=0, loops=0)", "ValueError: loops, unless"),
        ("run(process_apps.app, port=0, limit_max_requests=0)", "ValueError: limit_max_requests"),
        ("run(process_apps.app, port=0, limit_concurrency='9')", "TypeError: limit_concurrency"),
        ("run('a:b', log_config=pathlib.Path(__file__))", "loopgroup: cannot set up logging"),
        ("run(process_apps.app, port=0, loop='uvloop')", "ValueError: --loop uvloop cannot"),
        ("loopgroup.EventLoopGroup(1).submit(run, 'a:b').result()", "await serve() there"),
    ],
)
def test_run_says_why_it_cannot_serve(tmp_path, statements, cause):
    with running(statements, tmp_path) as program:
        assert program.finish() == 1
    assert cause in program.output and "returned" not in program.output
