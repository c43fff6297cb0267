"""A signal or a finalizer at each line of each call that the main thread can make."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("kind", "handler"),
    [("threads", "raise"), ("threads", "shutdown"), ("asyncio", "raise"), ("trio", "raise")],
)
@pytest.mark.timeout(180)
def test_it_is_handled_once_and_the_block_ends(kind, handler):
    assert try_each_line("interrupted_programs.py", kind, handler) > 400


@pytest.mark.parametrize(
    ("kind", "intruder"),
    [("trio", "ctrl-c"), ("trio", "handler"), ("trio", "finalizer"), ("asyncio", "finalizer")],
)
@pytest.mark.timeout(180)
def test_the_program_goes_on_and_nothing_is_lost(kind, intruder):
    assert try_each_line("reentrant_programs.py", kind, intruder) > 200


def try_each_line(name, kind, handler):
    programs = Path(__file__).with_name(name)
    finished = subprocess.run(
        [sys.executable, programs, kind, handler], capture_output=True, text=True
    )
    assert (finished.returncode, finished.stderr) == (0, "")
    return int(finished.stdout)


COLLECTING = """
import faulthandler, gc, socket, sys, threading
import anyio, loopgroup

def finalize(phase, info):
    # Each of these takes the channel's mutex, and so would hang if this thread had it.
    if phase == "start" and channel.pending_bytes >= 0 and channel.loop:
        collections.append(None)

async def main():
    global channel
    ours, theirs = socket.socketpair()
    async with loopgroup.EventLoopGroup(1) as group:
        channel, members = await group.register(ours), loopgroup.ChannelGroup()
        gc.callbacks.append(finalize)
        # Without the GIL, Python counts objects 512 at a time, and but for this 0 it would not
        # collect until the heap had grown by a quarter.
        gc.set_threshold(1, 0, 1000)
        async with channel.stream() as stream:
            for _ in range(50):
                kept.extend([[] for _ in range(100)])
                members.add(channel)
                members.broadcast(b"x")
                members.discard(channel)
                theirs.send(b"abc")
                await stream.send(await stream.receive(1) + await stream.receive())
                await channel.drain()
        gc.callbacks.remove(finalize)
    theirs.close()

collections, kept = [], []
faulthandler.dump_traceback_later(20, exit=True)
anyio.run(main, backend=sys.argv[1])
print(len(collections))
"""


def test_the_collector_never_runs_under_a_mutex(host):
    """Python 3.11 collects as it allocates, so there even compiled code can run a finalizer."""
    command = [sys.executable, "-c", COLLECTING, host]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert int(finished.stdout) > 0
