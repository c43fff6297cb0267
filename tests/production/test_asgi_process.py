"""One serving process: where the app runs, uvicorn's flags, signals, crashes and metrics."""

import json
import signal
import socket
import sys
import time

import pytest
import uvicorn
from processes import asgi, ask, connect, get
from support import BACKSTOP

from loopgroup._cli import asgi_flags, process
from loopgroup._cli.main import main
from loopgroup._cli.signals import handling
from loopgroup._group import sizing


def test_a_lone_loop_has_the_main_thread_and_the_app_is_loaded_inside_it():
    flags = ["--factory", "--port", 0]
    with asgi("process_apps:with_signal_handlers", *flags) as server:
        assert get(server.port(), path="/where") == "MainThread MainThread True set"
        server.send_signal(signal.SIGUSR2)
        server.send_signal(signal.SIGWINCH)
        server.expect("loop's handler")
        server.expect("plain handler")
        server.terminate()
        assert server.finish() == 0
    assert "stopping at once" not in server.output


def test_loops_that_share_an_app_can_handle_signals_once():
    with asgi("process_apps:with_signal_handlers_once", "--port", 0, "--loops", 2) as server:
        server.port()
        server.send_signal(signal.SIGUSR2)
        server.expect("loop's handler")
        server.terminate()
        assert server.finish() == 0


@pytest.mark.parametrize(
    ("app", "remedy"),
    [
        (["process_apps:with_signal_handlers_on_each"], "loopgroup.asgi.once()"),
        (["process_apps:with_signal_handlers", "--factory"], "With --loops 1"),
    ],
)
def test_an_app_that_cannot_start_on_shared_loops_is_told_what_to_do(app, remedy):
    with asgi(*app, "--port", 0, "--loops", 2) as server:
        assert server.finish() == 1
    assert remedy in server.output


def test_an_app_that_runs_a_loop_of_its_own_at_import_starts_too(tmp_path):
    source = "import asyncio\nasyncio.run(asyncio.sleep(0))\nfrom process_apps import app\n"
    (tmp_path / "early.py").write_text(source)
    flags = ["--app-dir", tmp_path, "--port", 0, "--loops", 1]
    with asgi("early:app", *flags) as server:
        assert get(server.port(), path="/where") == "MainThread MainThread False set"


@pytest.mark.parametrize(
    ("gil", "flags", "variable", "workers", "expected"),
    [
        (True, [], "", 1, 1),
        (True, [], "3", 1, 3),
        (True, ["--loops", "4"], "3", 2, 4),
        (False, [], "", 1, 1),
        (False, [], "3", 1, 3),
        (False, [], "", 2, 1),
        (True, ["--loops", "auto"], "3", 1, 6),
        (False, ["--loops", "auto"], "", 1, 6),
        (True, ["--app-per-loop"], "", 1, 1),
        (False, ["--app-per-loop"], "", 1, 6),
        (False, ["--app-per-loop"], "", 2, 1),
    ],
)
def test_the_default_number_of_loops(monkeypatch, gil, flags, variable, workers, expected):
    for module in (process, sizing):
        monkeypatch.setattr(module, "gil_is_on", lambda: gil)
    monkeypatch.setattr(sizing, "_container_quotas", list)
    monkeypatch.setenv("PYTHON_CPU_COUNT", "6")
    monkeypatch.setenv("LOOPGROUP_LOOPS", variable)
    assert process.count_loops(asgi_flags.parse(["a:b", *flags]), workers) == expected


def test_every_flag_of_uvicorns_is_ours_and_reaches_its_config(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["asgi", "--help"])
    shown = capsys.readouterr().out
    accepted = uvicorn.Config.__init__.__code__.co_varnames
    for parameter in uvicorn.main.params[1:]:
        assert all(flag in shown for flag in parameter.opts)
        assert parameter.name in (*accepted, "app_dir", "version")


@pytest.mark.parametrize(
    ("flags", "variables", "cause"),
    [
        (["--loop", "uvloop"], {}, "--loop uvloop cannot apply"),
        ([], {"UVICORN_LOOP": "uvloop"}, "UVICORN_LOOP"),
        (["--reload", "--limit-max-requests", "9"], {}, "--limit-max-requests cannot apply"),
        (["--port", "0", "--uds", "s"], {}, "--uds and --port both say where"),
        (["--env-file", "absent"], {}, "'absent' does not exist"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused_by_name(capsys, monkeypatch, flags, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match="2"):
        main(["asgi", "absent:app", *flags])
    assert cause in capsys.readouterr().err


def test_uvicorns_variables_an_env_file_and_a_json_log_config(tmp_path):
    (tmp_path / "env").write_text("GREETING=hello\r\nLOOPGROUP_LOOPS=3\r\n")
    logging = {
        "version": 1,
        "formatters": {"marked": {"format": "<%(name)s> %(message)s"}},
        "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "marked"}},
        "loggers": {"uvicorn": {"handlers": ["console"], "level": "INFO"}},
    }
    (tmp_path / "log.json").write_text(json.dumps(logging))
    env = {"UVICORN_APP": "process_apps:app", "UVICORN_PORT": "0", "UVICORN_HEADERS": "a:b"}
    flags = ["--env-file", tmp_path / "env", "--log-config", tmp_path / "log.json"]
    with asgi(*flags, "--loop", "asyncio", env=env) as server, connect(server.port()) as client:
        assert [ask(client, path="/env/GREETING"), ask(client, path="/loops")] == ["hello", "3"]
        client.request("GET", "/")
        assert client.getresponse().headers["a"] == "b"
        server.terminate()
        assert server.finish() == 0
    assert server.output.count("<loopgroup> serving on") == 1
    assert "<loopgroup> SIGTERM: draining" in server.output


@pytest.mark.parametrize("app", [["outer:app"], ["process_apps:buggy_factory", "--factory"]])
def test_a_failure_inside_the_app_shows_its_traceback(tmp_path, app):
    (tmp_path / "outer.py").write_text("import inner")
    (tmp_path / "inner.py").write_text("import absent_package")
    with asgi(*app, "--app-dir", tmp_path, "--port", 0) as server:
        assert server.finish() == 1
    assert "import absent_package" in server.output or 'int("x")' in server.output


def test_a_signal_ends_an_import_that_hangs(tmp_path):
    (tmp_path / "slow.py").write_text("import time\nprint('importing', flush=True)\ntime.sleep(60)")
    with asgi("slow:app", "--app-dir", tmp_path, "--port", 0, "--loops", 1) as server:
        server.expect("importing")
        server.send_signal(signal.SIGINT)
        assert server.wait(BACKSTOP) == 130


def test_an_endless_response_can_see_that_the_server_is_ending():
    with asgi("process_apps:app", "--port", 0) as server, connect(server.port()) as client:
        client.request("GET", "/until-exit")
        server.expect("streaming")
        server.terminate()
        assert client.getresponse().status == 200
        assert server.finish() == 0


def test_a_signal_to_a_forked_child_ends_the_child_and_not_the_server():
    with asgi("process_apps:app", "--port", 0) as server:
        assert get(server.port(), path="/fork") == str(-signal.SIGTERM)
        server.send_signal(signal.SIGINT)
        assert server.finish() == 0
    assert "SIGTERM" not in server.output


def test_a_thread_that_the_app_never_stops_does_not_keep_the_process():
    # Under nohup, the server would inherit that SIGHUP is ignored. It inherits no handler.
    with handling([signal.SIGHUP], print), asgi("process_apps:app", "--port", 0) as server:
        get(server.port(), path="/thread")
        server.send_signal(signal.SIGHUP)
        assert server.wait(BACKSTOP) == 0
        server.expect("without waiting for the app's threads: poller")


def test_a_lame_duck_accepts_connections_that_each_serve_one_request():
    with asgi("process_apps:app", "--port", 0, "--timeout-lame-duck", 600) as server:
        port = server.port()
        server.terminate()
        deadline = time.monotonic() + BACKSTOP
        while True:
            with connect(port) as client:
                client.request("GET", "/")
                if client.getresponse().will_close:
                    break
            assert time.monotonic() < deadline
        assert get(port) == str(server.pid)
        server.terminate()
        assert server.finish() == 128 + signal.SIGTERM


def test_a_lone_process_ends_after_its_request_limit_over_all_loops_and_its_lame_duck_time():
    flags = ["--loops", 2, "--limit-max-requests", 4, "--timeout-lame-duck", 1]
    with asgi("process_apps:app", "--port", 0, *flags) as server:
        assert [get(server.port()) for _ in range(4)] == [str(server.pid)] * 4
        assert server.finish() == 0


@pytest.mark.parametrize("loops", [1, 2])
def test_a_crashed_loop_ends_the_process_even_if_another_is_blocked(loops):
    with asgi("process_apps:app", "--port", 0, "--loops", loops) as server:
        with connect(server.port()) as crashing, connect(server.port()) as blocking:
            ask(crashing)
            if loops == 2:
                blocking.request("GET", "/block")
                server.expect("blocking")
            crashing.request("GET", "/crash")
            assert server.wait(BACKSTOP) == 1
        server.expect("loopgroup-0 crashed")


def test_sigusr1_metrics_and_a_second_signal_all_work_while_the_loop_is_blocked_in_c():
    flags = ["--port", 0, "--loops", 1, "--metrics-port", 0]
    with asgi("process_apps:app", *flags) as server:
        metrics_port = int(server.expect(r"metrics are on 127\.0\.0\.1 port (\d+)")[1])
        with connect(server.port()) as waiting, connect(server.port()) as blocking:
            waiting.request("GET", "/wait")
            server.expect("waiting")
            server.send_signal(signal.SIGUSR1)
            server.expect(r"(?s)tasks of process.*wait_for_nothing")
            blocking.request("GET", "/block-in-c")
            server.expect("blocking")
            metrics = get(metrics_port, path="/metrics")
            assert 'loopgroup_server_connections{server="asgi"} 2.0' in metrics
            assert "python_info" in metrics
            server.send_signal(signal.SIGUSR1)
            server.expect("pthread_mutex_lock")
            server.terminate()
            server.expect("draining")
            server.terminate()
            assert server.wait(BACKSTOP) == 128 + signal.SIGTERM


def test_a_broken_log_config_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "log.json").write_text("{")
    assert main(["asgi", "absent:app", "--log-config", str(tmp_path / "log.json")]) == 1
    assert "cannot set up logging from" in capsys.readouterr().err


def test_a_metrics_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--port", 0, "--metrics-port", taken.getsockname()[1]]
        with asgi("process_apps:app", *flags) as server:
            assert server.finish() == 1
    (line,) = server.output.splitlines()
    assert "choose another --metrics-port" in line
