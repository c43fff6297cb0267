"""Programs that get a real signal at each line that loopgroup runs on the main thread.

Run as `interrupted_programs.py HOST HANDLER`, it prints how many lines it tried.
"""

import concurrent.futures
import contextlib
import faulthandler
import gc
import logging
import signal
import socket
import sys
import threading
from pathlib import Path

import anyio

import loopgroup

PACKAGE = str(Path(loopgroup.__file__).parent)
FOLLOWED = ("threading", "concurrent.futures._base")  # Our calls into these are ours to protect.
groups, futures, sockets = [], [], []


def open_group(**options):
    groups.append(loopgroup.EventLoopGroup(1, max_sleep=None, shutdown_timeout=3600, **options))
    return groups[-1]


def keep(future):
    futures.append(future)
    return future


def connected_socket():
    sockets.extend(socket.socketpair())
    sockets[-1].send(b"x")
    return sockets[-2]


def jobs():
    with open_group(max_pending=2) as group:
        keep(group.submit(int)).add_done_callback(id, loop=group)
        futures[-1].result()
        group.execute(int)
        group.loops[0].execute_after_turn(int)
        keep(group.schedule(3600, int)).cancel()
        keep(group.schedule_at_fixed_rate(3600, 1, int)).request_cancel()
        keep(group.schedule_with_fixed_delay(3600, 1, int))
        list(group.map(abs, range(4)))


def lifecycle():
    with open_group() as group:
        loop = group.loops[0]
        loop.add_shutdown_hook(int)
        assert loop.token and group.statistics() and loop.selector_name
        keep(loop.rebuild_selector())
        group.dump_tasks()
        loop.shutdown_gracefully()
        group.shutdown(cancel_futures=True)


def sharing():
    send, receive = loopgroup.create_memory_object_stream(1)
    news = loopgroup.Broadcast()
    with open_group() as group:
        keep(group.submit(receive.receive))
        keep(group.submit(news.subscribe().receive))
        send.send_nowait(1)
        news.publish(1)
        send.close()
        news.close()
    receive.close()


def channels():
    with open_group() as group:
        channel = keep(group.submit(group.register, connected_socket())).result()
        members = loopgroup.ChannelGroup()
        members.add(channel)
        members.broadcast(b"x")
        members.discard(channel)
        channel.write(b"x")
        channel.flush()
        channel.write_and_flush(b"x")
        assert channel.stream() and channel.pending_bytes >= 0
        channel.shutdown_output()
        keep(channel.close())
        channel.abort()


async def calls():
    async with open_group() as group:
        await group.run(int)
        await keep(group.submit(int))
        await keep(group.submit(int)).wait()
        await group.run(group.run_on_host, int)
        with anyio.move_on_after(0):
            await keep(group.submit(anyio.sleep_forever))


async def task_groups():
    async def starts(task_status):
        task_status.started()
        await anyio.sleep_forever()

    async with open_group() as group, group.create_task_group() as tasks:
        tasks.start_soon(anyio.sleep_forever)
        await tasks.start(starts)
        tasks.cancel_scope.cancel()


async def blocks():
    async with (
        open_group() as group,
        group.open_per_loop(contextlib.AsyncExitStack),
        group.as_completed(abs, range(3), limit=2) as results,
    ):
        assert len([result async for result in results]) == 3


async def services():
    async with open_group() as group, anyio.create_task_group() as tasks:
        server = await tasks.start(group.serve_tcp, id)
        server.statistics()
        await server.drain()


async def streams():
    send, receive = loopgroup.create_memory_object_stream()

    async def reply():
        await send.send(await receive.receive())

    async with open_group() as group:
        keep(group.submit(reply))
        await send.send(1)
        await receive.receive()


async def channel_streams():
    async with open_group() as group:
        channel = await group.register(connected_socket())
        async with channel.stream() as stream:
            await stream.send(await stream.receive())
            await channel.drain()
            await stream.send_eof()


class Injector:
    """Raises SIGINT at the first line, of ours or called by ours, that it has not yet tried."""

    def __init__(self):
        self.tried = set()
        self.line = None

    def trace(self, frame, event, arg):
        if event == "call":
            is_ours = frame.f_code.co_filename.startswith(PACKAGE)
            is_below_ours = frame.f_back.f_trace and frame.f_globals["__name__"] in FOLLOWED
            return self.trace if is_ours or is_below_ours else None
        line = frame.f_code.co_filename, frame.f_lineno
        if event == "line" and not self.line and line not in self.tried and not is_entering(frame):
            self.tried.add(line)
            self.line = line
            sys.settrace(None)
            signal.raise_signal(signal.SIGINT)
        return self.trace


def is_entering(frame):
    """Interpreted, a block's exit runs a few bytecodes before it can protect itself."""
    while frame.f_globals["__name__"] == "loopgroup._interrupts":
        if getattr(frame.f_locals.get("fn"), "__name__", "") == "__exit__":
            return not frame.f_globals["_main"].is_deferring
        frame = frame.f_back
    return False


def count_interrupts(error):
    if isinstance(error, BaseExceptionGroup):
        return sum(map(count_interrupts, error.exceptions))
    if isinstance(error, loopgroup.LoopClosedError | concurrent.futures.CancelledError):
        return 0
    if not isinstance(error, KeyboardInterrupt):
        raise error
    assert not getattr(error, "__notes__", None), "it was taken for a second Ctrl-C"
    return 1


def run_once(program, host, injector):
    async def main():
        sys.settrace(injector.trace)
        try:
            await program()
        finally:
            sys.settrace(None)
        await anyio.lowlevel.checkpoint()

    try:
        if host == "threads":
            sys.settrace(injector.trace)
            program()
        else:
            anyio.run(main, backend=host)
    except BaseException as error:
        sys.settrace(None)
        return count_interrupts(error)
    sys.settrace(None)
    return 0


def main(host, handler):
    logging.disable()
    gc.disable()  # Python drops an exception from any finalizer, whoever wrote it.
    handled = []

    def shut_down(*_):
        handled.append(None)
        for group in groups:
            group.shutdown_gracefully(0, 0)

    if handler == "shutdown":
        signal.signal(signal.SIGINT, shut_down)
    injector = Injector()
    plain, asynchronous = (
        [jobs, lifecycle, sharing, channels],
        [calls, task_groups, blocks, services, streams, channel_streams],
    )
    for program in plain if host == "threads" else asynchronous:
        while True:
            injector.line = None
            faulthandler.dump_traceback_later(20, exit=True)
            try:
                interrupts = run_once(program, host, injector)
            except TimeoutError:
                assert handled
                interrupts = 0
            where = program.__name__, injector.line
            assert interrupts + len(handled) == bool(injector.line), (interrupts, *where)
            assert all(future.done() for future in futures), where
            left = [each for each in threading.enumerate() if each.name.startswith("loopgroup")]
            assert not left, (left, *where)
            for group in groups:
                group.shutdown()  # Interrupted before its block, it has no thread to show for it.
            for sock in sockets:
                sock.close()
            for each in (groups, futures, sockets, handled):
                each.clear()
            gc.collect(0)
            if injector.line is None:
                break
    print(len(injector.tried))


if __name__ == "__main__":
    main(*sys.argv[1:])
