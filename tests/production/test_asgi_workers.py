"""--workers and --reload."""

import concurrent.futures
import contextlib
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import threading

import psutil
import pytest
from processes import HERE, ask, connect, family, get
from support import BACKSTOP, block_until

VERSIONED = """
import os
from process_apps import make

async def answer(path):
    return f"{os.getpid()} VERSION"

app = make(answer)
"""


@contextlib.contextmanager
def posting(port):
    """POSTs on kept connections and on new ones, never retried. Gives a look at the answers."""
    stop, lock, answers = threading.Event(), threading.Lock(), set()

    def client(keeps):
        with connect(port) as connection:
            while not stop.wait(0.005):
                answer = ask(connection, "POST") if keeps else get(port, method="POST")
                with lock:
                    answers.add(answer)

    def look():
        for future in futures:
            if future.done():
                future.result()
        with lock:
            return set(answers)

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        futures = [threads.submit(client, keeps) for keeps in (True, True, False)]
        try:
            yield look
        finally:
            stop.set()
    look()


def started(parent, count):
    """The ids of the first so many workers."""
    parent.expect(rf"(?s)(process \d+ started.*){{{count}}}")
    return [int(pid) for pid in re.findall(r"process (\d+) started", parent.output)]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def write_app(folder, version):
    draft = folder / "draft"
    draft.write_text(VERSIONED.replace("VERSION", version))
    draft.rename(folder / "versioned.py")


def test_sighup_replaces_every_worker_and_fails_no_request_even_if_the_new_code_is_broken(tmp_path):
    write_app(tmp_path, "old")
    with family("versioned:app", "--app-dir", tmp_path, "--workers", 2) as parent:
        with posting(parent.port()) as answers:
            old = started(parent, 2)
            (tmp_path / "versioned.py").write_text("import absent")
            parent.send_signal(signal.SIGHUP)
            parent.expect("the old workers go on")
            write_app(tmp_path, "newest")
            parent.send_signal(signal.SIGHUP)
            for pid in old:
                parent.expect(f"process {pid} stopped")
            block_until(lambda: any("newest" in answer for answer in answers()))
        os.killpg(parent.pid, signal.SIGINT)  # Ctrl-C.
        assert parent.finish() == 0
    assert len(started(parent, 4)) == 4
    assert "died" not in parent.output and "stopping at once" not in parent.output


def test_a_worker_at_its_request_limit_is_replaced_and_fails_no_request():
    with family("process_apps:app", "--workers", 1, "--limit-max-requests", 20) as parent:
        with posting(parent.port()) as answers:
            started(parent, 3)
            block_until(lambda: len(answers()) >= 3)
        parent.terminate()
        assert parent.finish() == 0
    assert "ERROR" not in parent.output


def test_a_worker_that_dies_crashes_or_freezes_is_replaced_and_none_outlives_the_supervisor():
    flags = ["--workers", 1, "--timeout-worker-healthcheck", 2]
    with family("process_apps:app", *flags) as parent:
        port = parent.port()
        os.kill(int(get(port)), signal.SIGKILL)
        assert int(get(port, path="/")) == started(parent, 2)[1]
        with connect(port) as client:
            client.request("GET", "/crash")
            os.kill(started(parent, 3)[2], signal.SIGSTOP)
        last = int(get(port))
        assert last == started(parent, 4)[3]
        parent.kill()
        block_until(lambda: has_ended(last))
    for line in ("died with signal 9", "died with status 1", "has been silent for 2 s"):
        assert line in parent.output


def test_the_supervisor_gathers_metrics_passes_on_signals_and_stops_at_a_second():
    with family("process_apps:app", "--metrics-port", 0, env={"WEB_CONCURRENCY": "2"}) as parent:
        metrics_port = int(parent.expect(r"metrics are on 127\.0\.0\.1 port (\d+)")[1])
        port, workers = parent.port(), started(parent, 2)
        get(port)
        pattern = r'loopgroup_server_accepted_total{server="asgi",worker="(\d)"} (\d)'
        accepted = dict(re.findall(pattern, get(metrics_port, path="/metrics")))
        assert sorted(accepted) == sorted(accepted.values()) == ["0", "1"]
        parent.send_signal(signal.SIGUSR1)
        for pid in workers:
            parent.expect(f"tasks of process {pid}")
        parent.send_signal(signal.SIGTTOU)
        parent.expect(r"process \d+ stopped")
        with connect(port) as client:
            client.request("GET", "/block")
            parent.expect("blocking")
            parent.terminate()
            parent.expect("draining")
            parent.terminate()
            assert parent.wait(BACKSTOP) == 128 + signal.SIGTERM
        assert all(map(has_ended, workers))


def test_workers_that_cannot_start_end_the_command():
    with family("asgi_apps:fails_to_start", "--workers", 1) as parent:
        assert parent.finish() == 1
    assert "no database" in parent.output


@pytest.mark.parametrize("ending", ["ctrl-c", "killed"])
def test_reload_serves_an_edit_and_fails_no_request(tmp_path, ending):
    write_app(tmp_path, "old")
    flags = ["--app-dir", tmp_path, "--reload", "--reload-dir", tmp_path, "--reload-delay", 0.05]
    with family("versioned:app", *flags) as parent:
        port = parent.port()
        if ending == "killed":
            child = int(get(port).split()[0])
            parent.send_signal(signal.SIGUSR1)
            parent.expect(f"tasks of process {child}")
            parent.kill()
            return block_until(lambda: has_ended(child))
        with posting(port) as answers:
            write_app(tmp_path, "newest")
            parent.expect(r"(?s)(serving on.*){2}")
            block_until(lambda: any("newest" in answer for answer in answers()))
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.finish() == 0
    assert len(re.findall(r"process \d+ stopped", parent.output)) == 2


def test_reload_does_not_wait_for_an_endless_response(tmp_path):
    (tmp_path / "edited.py").write_text("from process_apps import app")
    flags = ["--app-dir", tmp_path, "--reload", "--reload-dir", tmp_path, "--reload-delay", 0.05]
    with family("edited:app", *flags) as parent, connect(parent.port()) as tab:
        tab.request("GET", "/wait")
        parent.expect("waiting")
        (tmp_path / "edited.py").write_text("from asgi_apps import app")
        parent.expect("Reloading")
        block_until(lambda: "http" in get(parent.port()))


@pytest.mark.parametrize("lack", ["folder", "descriptors"])
def test_a_successor_that_cannot_be_spawned_costs_only_the_restart(tmp_path, lack):
    if lack == "descriptors" and sys.platform != "linux":
        pytest.skip("needs prlimit")
    (folder := tmp_path / "release").mkdir()
    with family("process_apps:app", "--workers", 1, "--app-dir", HERE, cwd=folder) as parent:
        old = get(parent.port())
        if lack == "folder":
            folder.rmdir()
        else:
            limits = resource.prlimit(parent.pid, resource.RLIMIT_NOFILE)
            resource.prlimit(parent.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        parent.send_signal(signal.SIGHUP)
        parent.expect("cannot start worker 0 .* the old workers go on")
        assert get(parent.port()) == old
        if lack == "descriptors":
            resource.prlimit(parent.pid, resource.RLIMIT_NOFILE, limits)
            parent.send_signal(signal.SIGHUP)
            parent.expect(f"process {old} stopped")
            assert get(parent.port()) != old
        parent.terminate()
        assert parent.finish() == 0


def test_the_supervisor_ignores_the_signals_that_uvicorns_does():
    with family("process_apps:app", "--workers", 1) as parent:
        worker = get(parent.port())
        for number in (signal.SIGQUIT, signal.SIGUSR2):
            parent.send_signal(number)
            parent.expect(f"{number.name} is ignored")
        assert get(parent.port()) == worker


SURROUNDINGS = """
import atexit, multiprocessing, sys
from process_apps import make, say

async def answer(path):
    name = multiprocessing.current_process().name.partition("-")[0]
    return f"{name} {multiprocessing.get_start_method()} {sys.stdin.readline().strip()}"

atexit.register(say, "at exit")
app = make(answer)
"""


def test_the_first_worker_and_a_later_one_find_the_process_that_uvicorns_would(tmp_path):
    (tmp_path / "curious.py").write_text(SURROUNDINGS)
    flags = ["--app-dir", tmp_path, "--workers", 1]
    with family("curious:app", *flags, stdin=subprocess.PIPE) as parent:
        print("one", file=parent.stdin, flush=True)
        assert get(parent.port()) == "SpawnProcess spawn one"
        parent.send_signal(signal.SIGHUP)
        parent.expect("at exit")
        print("two", file=parent.stdin, flush=True)
        assert get(parent.port()) == "SpawnProcess spawn two"
        parent.terminate()
        assert parent.finish() == 0
    assert parent.output.count("at exit") == 2


def test_no_worker_outlives_a_supervisor_that_is_killed_or_cannot_serve_metrics():
    with family("process_apps:app", "--workers", 2) as parent:
        port, workers = parent.port(), started(parent, 2)
        with family("process_apps:app", "--workers", 2, "--metrics-port", port) as other:
            assert other.finish() == 1  # Its workers would hold its output open.
        assert "choose another --metrics-port" in other.output
        parent.kill()
        block_until(lambda: all(map(has_ended, workers)))


@pytest.mark.parametrize("flag", ["--workers=1", "--reload"])
def test_an_ipv6_listener_takes_ipv4_clients_too(flag):
    if not socket.has_dualstack_ipv6():
        pytest.skip("needs IPv6")
    # As `::` would, but on loopback.
    with family("process_apps:app", flag, "--host", "::ffff:127.0.0.1") as parent:
        assert get(int(parent.expect(r"serving on http://\[.*\]:(\d+)")[1]))
