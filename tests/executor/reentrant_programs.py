"""Programs that are broken into at each line of each call, and must then go on unharmed.

Run as `reentrant_programs.py HOST INTRUDER`, it prints how many lines it tried. The intruder is:

- `ctrl-c`, which the program catches;
- `handler`, a signal handler that calls loopgroup;
- `finalizer`, the same calls where nothing can put them off, as when the collector runs.
"""

import contextlib
import faulthandler
import gc
import signal
import socket
import sys
import threading

import anyio
from interrupted_programs import PACKAGE

import loopgroup

# What our calls run on the way to waking a host.
FOLLOWED = ("trio._core._entry_queue", "trio._core._generated_run", "sniffio", "threading")


class Intruder:
    def __init__(self, kind):
        self.kind = kind
        self.tried = set()
        self.line = self.action = None
        if kind == "handler":
            signal.signal(signal.SIGINT, lambda *_: self.act())

    def act(self):
        action, self.action = self.action, None
        if action is not None:
            action()

    @contextlib.contextmanager
    def may(self, action):
        """`action` is called once: at a line of the block that is new, or else at its end."""
        self.action = action
        try:
            sys.settrace(self.trace)
            try:
                yield
            finally:
                sys.settrace(None)
        except* KeyboardInterrupt:
            assert self.kind == "ctrl-c"
        self.act()

    def trace(self, frame, event, arg):
        if event == "call":
            is_ours = frame.f_code.co_filename.startswith(PACKAGE)
            is_below_ours = frame.f_back.f_trace and frame.f_globals["__name__"] in FOLLOWED
            return self.trace if is_ours or is_below_ours else None
        outermost = frame
        while outermost.f_back.f_trace:
            outermost = outermost.f_back
        line = outermost.f_code.co_name, frame.f_code.co_filename, frame.f_lineno
        if event == "line" and not self.line and line not in self.tried:
            self.tried.add(line)
            self.line = line
            if self.kind == "finalizer":
                self.act()
            else:
                signal.raise_signal(signal.SIGINT)
        return self.trace


@contextlib.asynccontextmanager
async def connected(group):
    ours, theirs = socket.socketpair()
    with theirs:
        channel = await group.register(ours)
        yield channel, theirs
        await channel.close()


async def receive_all(sock):
    return await anyio.to_thread.run_sync(sock.recv, 100, socket.MSG_WAITALL)


async def stream_calls(group, intruder):
    async with connected(group) as (channel, peer):
        stream = channel.stream()
        with intruder.may(lambda: channel.write_and_flush(b"!")):
            with anyio.move_on_after(0):
                await stream.receive()
            peer.send(b"abc")
            await stream.send(await stream.receive(1))
            await stream.send(await anext(stream))
            await channel.drain()
            await anyio.lowlevel.checkpoint()
        await stream.aclose()
        sent = await receive_all(peer)
        assert sent.count(b"!") == 1, sent
        assert sent.replace(b"!", b"") == b"abc" or intruder.kind == "ctrl-c", sent


async def closing_a_stream(group, intruder):
    async def receive():
        with contextlib.suppress(anyio.ClosedResourceError):
            await stream.receive()

    async with connected(group) as (channel, peer), anyio.create_task_group() as tasks:
        stream = channel.stream()
        tasks.start_soon(receive)
        await anyio.wait_all_tasks_blocked()
        with intruder.may(channel.close):
            await stream.aclose()
            await anyio.lowlevel.checkpoint()
        assert await receive_all(peer) == b""


async def channel_calls(group, intruder):
    async with connected(group) as (channel, peer):
        members = loopgroup.ChannelGroup()
        with intruder.may(lambda: (members.add(channel), members.broadcast(b"!"))):
            members.add(channel)
            members.broadcast(b"a")
            channel.write_and_flush(b"b")
            assert channel.pending_bytes >= 0 and not channel.close_future.done()
            await anyio.lowlevel.checkpoint()
        await members.close()
        sent = await receive_all(peer)
        assert sent.count(b"!") == 1, sent
        assert sent.replace(b"!", b"") == b"ab" or intruder.kind == "ctrl-c", sent


async def jobs(group, intruder):
    futures = []
    with intruder.may(lambda: futures.extend([group.submit(int), group.schedule(0, int)])):
        await group.run(int)
        group.schedule(3600, int).cancel()
        await anyio.lowlevel.checkpoint()
    assert [await future for future in futures] == [0, 0]
    assert [each.name for each in threading.enumerate()].count(group.loops[0].name) == 1


async def when_all_wait(intruder):
    await anyio.wait_all_tasks_blocked()
    sys.settrace(None)
    intruder.act()


async def memory_streams(group, intruder):
    send, receive = loopgroup.create_memory_object_stream(1)
    with send, receive, intruder.may(lambda: send.send_nowait(1)):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(when_all_wait, intruder)
            assert await receive.receive() == 1


async def broadcasts(group, intruder):
    news = loopgroup.Broadcast()
    one, other = news.subscribe(), news.subscribe()
    with news, one, other, intruder.may(lambda: news.publish("!")):
        news.publish("a")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(when_all_wait, intruder)
            heard = [await one.receive(), await one.receive()]
        assert heard == [other.receive_nowait(), other.receive_nowait()]


async def semaphores(group, intruder):
    semaphore = loopgroup.Semaphore(1)
    with intruder.may(semaphore.release):
        async with anyio.create_task_group() as tasks:
            await semaphore.acquire()
            tasks.start_soon(semaphore.acquire)
            await anyio.wait_all_tasks_blocked()
            semaphore.release()
            tasks.start_soon(when_all_wait, intruder)
            await semaphore.acquire()
    assert semaphore.statistics().tasks_waiting == 0
    assert semaphore.value == 0 or intruder.kind == "ctrl-c"


async def events(group, intruder):
    event = loopgroup.Event()
    waiting = group.submit(event.wait)
    with intruder.may(event.set):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(when_all_wait, intruder)
            await event.wait()
    await waiting


PROGRAMS = [stream_calls, closing_a_stream, channel_calls, jobs, memory_streams, broadcasts]
PROGRAMS += [semaphores, events]


async def attempt(program, intruder):
    async with loopgroup.EventLoopGroup(1, max_sleep=None, shutdown_timeout=3600) as group:
        await program(group, intruder)


def main(host, kind):
    gc.disable()
    intruder, count = Intruder(kind), 0
    for program in PROGRAMS:
        intruder.tried.clear()
        while True:
            intruder.line = None
            faulthandler.dump_traceback_later(20, exit=True)
            try:
                anyio.run(attempt, program, intruder, backend=host)
            except BaseException as error:
                error.add_note(f"in {program.__name__}, at {intruder.line}")
                raise
            gc.collect(0)
            if intruder.line is None:
                break
        count += len(intruder.tried)
    print(count)


if __name__ == "__main__":
    main(*sys.argv[1:])
