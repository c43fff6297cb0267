import signal
import socket
import ssl
import sys
from importlib.metadata import version

import httpx
import pytest
import trustme
from processes import HERE, Process, asgi, ask, connect
from support import BACKSTOP

from loopgroup._cli.main import main


def test_sigterm_drains_and_exits_0():
    with asgi("asgi_apps:app", "--host", "127.0.0.1", "--port", 0, "--loops", 2) as process:
        port = process.port()
        with connect(port) as idle, connect(port) as busy:
            assert [ask(idle).split()[1], ask(busy).split()[1]] == ["0", "1"]
            busy.request("POST", "/upload", headers={"content-length": "1"})
            process.expect("reading")
            process.terminate()
            assert idle.sock.recv(1) == b""
            busy.send(b"x")
            assert busy.getresponse().status == 200
        assert process.finish() == 0
    for line in ("startup 0", "startup 1", "shutdown 0", "shutdown 1", '"GET / HTTP/1.1" 200'):
        assert line in process.output
    assert "GIL back on" not in process.output


def test_a_second_signal_stops_even_a_blocked_loop():
    flags = ["--port", 0, "--loops", 2, "--blocked-after", 0.05]
    with asgi("asgi_apps:app", *flags) as process, connect(process.port()) as connection:
        connection.request("GET", "/block")
        process.expect(r"time\.sleep\(30\)")
        process.terminate()
        process.expect("draining")
        process.send_signal(signal.SIGINT)
        assert process.wait(BACKSTOP) == 130


def test_a_signal_during_start_up_ends_it():
    with asgi("asgi_apps:never_starts", "--port", 0) as process:
        process.expect("starting")
        process.send_signal(signal.SIGINT)
        assert process.finish() == 0
    assert "Traceback" not in process.output


def test_uvicorns_flags_reach_it(tmp_path):
    authority, pem, path = trustme.CA(), tmp_path / "server.pem", str(tmp_path / "s")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
    context = ssl.create_default_context()
    authority.configure_trust(context)
    flags = ["--factory", "--app-dir", HERE, "--uds", path, "--ssl-certfile", pem]
    flags += ["--no-access-log", "--no-server-header", "--header", "X-Site: a"]
    with asgi("asgi_apps:make_app", *flags, cwd=tmp_path) as process:
        process.expect("serving on unix socket")
        with httpx.Client(transport=httpx.HTTPTransport(uds=path, verify=context)) as client:
            response = client.get("https://localhost/")
        process.terminate()
        assert process.finish() == 0
    assert response.text.split()[2] == "https"
    assert response.headers["x-site"] == "a"
    assert "server" not in response.headers
    assert "GET" not in process.output
    assert not (tmp_path / "s").exists()


@pytest.fixture
def fail(capsys, monkeypatch):
    """Run the command in this process, where it is quick, and return its one line."""
    monkeypatch.chdir(HERE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("logging.config.dictConfig", lambda settings: None)

    def fail(*arguments):
        assert main(["asgi", *map(str, arguments)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return fail


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere:app"], 'Could not import module "nowhere"'),
        (["nowhere.inside:app"], "No module named 'nowhere'"),
        (["asgi_apps:absent"], 'Attribute "absent" not found'),
        (["asgi_apps"], "module:attribute"),
        (["asgi_apps:os"], "must be an ASGI callable, not module"),
        (["asgi_apps:fails_to_start"], "startup failed on loopgroup-0: no database at all"),
        (["asgi_apps:app", "--ssl-certfile", "absent.pem"], "cannot read --ssl-certfile"),
        (["asgi_apps:app", "--ssl-certfile", "asgi_apps.py"], "give a PEM certificate"),
        (["asgi_apps:app", "--ssl-keyfile", "asgi_apps.py"], "needs its certificate"),
    ],
)
def test_a_failure_to_start_is_one_line(fail, arguments, cause):
    assert cause in fail(*arguments, "--port", 0)


def test_a_port_in_use_is_one_line(fail):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in fail("asgi_apps:app", "--port", taken.getsockname()[1])


def test_a_descriptor_that_is_no_socket_is_one_line(fail):
    with open(__file__) as file:
        assert "not an inherited socket" in fail("asgi_apps:app", "--fd", file.fileno())


def test_a_bug_in_the_apps_module_keeps_its_traceback(fail, tmp_path):
    (tmp_path / "buggy_app.py").write_text("int('x')")
    with pytest.raises(ValueError, match="invalid literal"):
        fail("buggy_app:app", "--app-dir", tmp_path, "--port", 0)


@pytest.mark.parametrize(
    "flag", ["--loops=0", "--loops=all", "--port=65536", "--timeout-keep-alive=nan"]
)
def test_a_bad_number_is_refused_with_its_range(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["asgi", "asgi_apps:app", flag])
    assert ": give a " in capsys.readouterr().err


@pytest.mark.parametrize("command", [[], ["asgi"]])
def test_the_version_names_loopgroup(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--version"])
    assert capsys.readouterr().out.startswith(f"loopgroup {version('loopgroup')}")


WITHOUT_EXTRAS = """
import sys, loopgroup
from loopgroup._cli.main import main
assert not {"uvicorn", "prometheus_client"} & set(sys.modules)
assert not hasattr(loopgroup, "absent")
sys.modules["uvicorn"] = sys.modules["prometheus_client"] = None
for name in ("asgi", "prometheus"):
    try:
        getattr(loopgroup, name)
    except ImportError as error:
        print(error, flush=True)
status = main(["asgi", "asgi_apps:app", "--port", "0"])
del sys.modules["uvicorn"], sys.modules["prometheus_client"]
print(loopgroup.asgi.serve.__name__, loopgroup.prometheus.Collector.__name__)
sys.exit(status)
"""


def test_extras_load_at_first_use_and_a_missing_one_is_named():
    with Process([sys.executable, "-c", WITHOUT_EXTRAS]) as process:
        assert process.finish() == 1
    assert process.output.splitlines() == [
        "serving ASGI needs uvicorn: pip install 'loopgroup[asgi]'",
        "Prometheus metrics need prometheus-client: pip install 'loopgroup[prometheus]'",
        "loopgroup: serving ASGI needs uvicorn: pip install 'loopgroup[asgi]'",
        "serve Collector",
    ]
