import os
import subprocess
import sys

import pytest
from programs import compile_shim

PROGRAM = """
import ctypes, random, socket, sys, loopgroup

class Echo(loopgroup.ChannelHandler):
    def channel_read(self, ctx, message):
        ctx.write_and_flush(message)

ours, theirs = socket.socketpair()
with theirs, loopgroup.EventLoopGroup(1, selector="epoll", max_sleep=None) as group:
    group.submit(group.register, ours, lambda c: c.pipeline.add_last(Echo())).result()
    for seed in range(50):
        message = random.Random(seed).randbytes(5000)
        theirs.sendall(message)
        assert theirs.recv(5000, socket.MSG_WAITALL) == message
print(ctypes.c_long.in_dll(ctypes.CDLL(sys.argv[1]), "faults").value)
"""


@pytest.mark.native
@pytest.mark.needs("cc")
def test_the_native_selector_survives_failing_system_calls(tmp_path):
    shim = compile_shim("flaky_syscalls.c", tmp_path)
    run = subprocess.run(
        [sys.executable, "-c", PROGRAM, shim],
        env={**os.environ, "LD_PRELOAD": str(shim)},
        capture_output=True,
        text=True,
        timeout=30,
    )
    assert (run.returncode, run.stderr) == (0, "")
    assert int(run.stdout) > 100
