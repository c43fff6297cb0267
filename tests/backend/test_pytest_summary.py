"""What the plugin lists in a run's summary, and what it fails under loopgroup_strict."""

import re
import subprocess
import sys

import pytest

SOURCE = """
import asyncio, threading, anyio, loopgroup, pytest

kept = []

@pytest.fixture
def anyio_backend():
    return "loopgroup", {"loops": 2}

@pytest.fixture(scope="module")
def wide():
    with loopgroup.EventLoopGroup(1) as group:
        yield group

def call_wrongly(group):
    group.submit(asyncio.get_running_loop).result().call_soon(int)

def test_bad_wrong_thread(wide):
    call_wrongly(wide)

def test_bad_wrong_thread_at_the_same_place(wide):
    call_wrongly(wide)

def test_bad_wrong_thread_on_the_fixture(loop_group):
    call_wrongly(loop_group)

@pytest.mark.anyio
async def test_bad_execute_on_the_backend():
    loopgroup.current_group().execute(int, "executed")

def test_bad_kept_future(wide):
    kept.append(wide.submit(int, "kept"))
    wide.submit(int).result()

def test_good_although_it_drops_that_future():
    kept.clear()

def test_bad_periodic_job(wide):
    failed = threading.Event()
    kept.append(wide.schedule_at_fixed_rate(0, 1, int, "ticked"))
    kept[-1].add_done_callback(lambda _: failed.set())
    failed.wait()

def test_bad_dropped_task(wide):
    async def fail():
        raise KeyError("stray")
    async def start():
        await asyncio.wait([asyncio.create_task(fail())])
    wide.submit(start).result()
    wide.submit(int).result()

def test_good_failure_that_is_seen(wide):
    assert wide.submit(int, "x").exception()

def test_good_periodic_failure_that_is_seen_late(wide):
    test_bad_periodic_job(wide)
    assert kept[-1].exception()

def test_good_refusal():
    with loopgroup.EventLoopGroup(1, wrong_thread="raise") as group:
        with pytest.raises(loopgroup.WrongThreadError):
            call_wrongly(group)

def test_good_handler_of_its_own():
    with loopgroup.EventLoopGroup(1) as group:
        group.execute(lambda: asyncio.get_running_loop().set_exception_handler(lambda *_: None))
        group.execute(int, "handled")
"""
BAD = set(re.findall(r"def (test_bad\w+)", SOURCE))


def run_pytest(folder, *options):
    (folder / "test_it.py").write_text(SOURCE)
    (folder / "pytest.ini").touch()  # Or it would find ours, if the folder is in the checkout.
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "--assert=plain"]
    command += ["-p", "anyio", "-p", "loopgroup", "--tb=no", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("options", [(), ("-p", "xdist", "-n1")], ids=["plain", "xdist"])
def test_the_summary_lists_each_mistake_under_its_test(tmp_path, options):
    child = run_pytest(tmp_path, *options)
    assert child.returncode == pytest.ExitCode.OK, child.stdout + child.stderr
    listed = dict(re.findall(r"^test_it.py::(\w+)\n((?:  .*\n)+)", child.stdout, re.MULTILINE))
    assert listed.keys() == BAD
    assert re.search(r"call_soon\(\) .* at .*test_it.py:16", listed["test_bad_wrong_thread"])
    assert "'executed'" in listed["test_bad_execute_on_the_backend"]
    assert "'kept'" in listed["test_bad_kept_future"]
    assert "'ticked'" in listed["test_bad_periodic_job"]
    assert "'stray'" in listed["test_bad_dropped_task"]


def test_loopgroup_strict_fails_just_those_tests(tmp_path):
    child = run_pytest(tmp_path, "-o", "loopgroup_strict=true")
    failed = re.findall(r"^(?:FAILED|ERROR) test_it.py::(\w+)", child.stdout, re.MULTILINE)
    assert sorted(failed) == sorted(BAD), child.stdout + child.stderr
