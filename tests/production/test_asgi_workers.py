"""--workers and --reload."""

import concurrent.futures
import contextlib
import os
import re
import signal
import threading

import psutil
import pytest
from processes import asgi, ask, connect, get
from support import BACKSTOP, block_until

VERSIONED = """
import os
from process_apps import make

async def answer(path):
    return f"{os.getpid()} VERSION"

app = make(answer)
"""


@contextlib.contextmanager
def family(*arguments, **options):
    """The command in a process group of its own, as a terminal would run it."""
    with asgi(*arguments, "--port", 0, "--no-access-log", process_group=0, **options) as parent:
        try:
            yield parent
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)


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
