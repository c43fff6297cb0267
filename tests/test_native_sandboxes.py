"""The native selector makes the newer system calls where that is safe, and does without elsewhere.

Each filter binds only the subprocess that installs it.
"""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
from programs import compile_shim
from test_ring import require_no_filter, require_ring

pytestmark = pytest.mark.native

IO_URING_SETUP, IO_URING_ENTER, EPOLL_PWAIT2 = 425, 426, 441
KILL_PROCESS, TRAP, REFUSE = 0x80000000, 0x30000, 0x50000 | errno.EPERM

PRELUDE = """
import asyncio, ctypes, resource, struct, threading, loopgroup, test_ring
from loopgroup._selectors.choice import selector_opener

def forbid(call, action):
    load_number, jump_if_equal, answer, allow = 0x20, 0x15, 0x06, 0x7FFF0000
    steps = ctypes.create_string_buffer(struct.pack(
        "HBBI" * 4,
        *(load_number, 0, 0, 0),
        *(jump_if_equal, 1, 0, call),
        *(answer, 0, 0, allow),
        *(answer, 0, 0, action),
    ))
    no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    prctl = ctypes.CDLL(None).prctl
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(set_seccomp, filter_mode, struct.pack("HP", 4, ctypes.addressof(steps))) == 0

def sleep(loop=None):
    with asyncio.Runner(loop_factory=lambda: loop or loopgroup.new_event_loop()) as runner:
        for seconds in (0.0003, 0.0025):
            runner.run(asyncio.sleep(seconds))
"""


def run(program, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "LOOPGROUP_URING"}
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + program],
        env=environment | variables,
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        timeout=30,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


@pytest.mark.parametrize(
    ("call", "action"),
    [
        (IO_URING_SETUP, KILL_PROCESS),
        (IO_URING_ENTER, TRAP),
        (EPOLL_PWAIT2, KILL_PROCESS),
        (EPOLL_PWAIT2, REFUSE),
    ],
)
def test_no_filter_on_a_newer_call_stops_a_loop(call, action):
    program = f"""
sleep()  # What held for an earlier loop says nothing of a later one.
forbid({call}, {action})
sleep()
print(test_ring.exchange_many_sizes(40))
"""
    assert run(program) == "[]"


def test_a_filter_on_one_thread_is_seen():
    program = f"""
thread = threading.Thread(target=lambda: (forbid({EPOLL_PWAIT2}, {KILL_PROCESS}), sleep()))
thread.start()
thread.join()
"""
    assert run(program) == ""


def test_the_variable_prepares_a_loop_for_a_filter_that_comes_later():
    program = f"""
loop = loopgroup.new_event_loop()
forbid({EPOLL_PWAIT2}, {KILL_PROCESS})
sleep(loop)
"""
    assert run(program, LOOPGROUP_URING="0") == ""


def test_the_variable_vouches_for_the_ring_and_for_nothing_else():
    require_ring()
    program = f"""
forbid({EPOLL_PWAIT2}, {KILL_PROCESS})
sleep()
print(*test_ring.exchange_many_sizes(40))
"""
    assert int(run(program, LOOPGROUP_URING="1")) > 200


@pytest.mark.parametrize("timeout", [0.0001, 0.0011])
def test_a_filter_does_not_round_waits_to_milliseconds(timeout):
    program = f"""
forbid({EPOLL_PWAIT2}, {REFUSE})
selector = selector_opener("epoll")()
for _ in range(5000):  # A busy machine may make any one of them late.
    assert selector.exchange([], {timeout}) == [] and selector.waited >= {timeout}
    if selector.waited < {timeout} + 0.0009:
        print("on time")
        break
"""
    assert run(program) == "on time"


@pytest.mark.needs("cc")
def test_epoll_pwait2_is_tried_once_on_a_kernel_that_lacks_it(tmp_path):
    require_no_filter()
    shim = compile_shim("flaky_ring.c", tmp_path)
    program = f"""
sleep()
print(ctypes.c_long.in_dll(ctypes.CDLL({str(shim)!r}), "faults").value)
"""
    preloaded = f"{os.environ.get('LD_PRELOAD', '')} {shim}"  # After a sanitizer's runtime.
    assert run(program, LD_PRELOAD=preloaded, RING_FAULT="wait") == "1"
