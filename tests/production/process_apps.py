"""Apps that do what is usual in a process of their own. The path names what a request does."""

import asyncio
import contextlib
import contextvars
import ctypes
import multiprocessing
import os
import signal
import threading
import time
import warnings

import anyio
from asgi_apps import say

import loopgroup

IMPORTED_ON = threading.current_thread().name
try:
    IMPORTED_IN = asyncio.get_running_loop()
except RuntimeError:
    IMPORTED_IN = None
setting = contextvars.ContextVar("setting", default="unset")
setting.set("set")


async def respond(send, text):
    body = str(text).encode()
    headers = [(b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def make(answer, startup=lambda: None, shutdown=lambda: None):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            return await respond(send, await answer(scope["path"][1:]))
        for phase, step in [("startup", startup), ("shutdown", shutdown)]:
            await receive()
            step()
            await send({"type": f"lifespan.{phase}.complete"})

    return app


async def wait_for_nothing():
    say("waiting")
    await asyncio.Event().wait()


async def act(action):
    if action == "where":
        is_same_loop = IMPORTED_IN is asyncio.get_running_loop()
        return f"{IMPORTED_ON} {threading.current_thread().name} {is_same_loop} {setting.get()}"
    if action == "loops":
        return len(loopgroup.current_group().loops)
    if action == "crash":
        asyncio.get_running_loop().stop()
    elif action == "wait":
        await wait_for_nothing()
    elif action == "wait-in-finally":
        try:
            await wait_for_nothing()
        finally:
            await asyncio.Event().wait()
    elif action == "wait-for-ever":
        say("waiting")
        while True:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
    elif action == "wait-in-thread":
        say("waiting")
        await anyio.to_thread.run_sync(time.sleep, 60)
    elif action == "block":
        say("blocking")
        time.sleep(30)
    elif action == "block-in-c":
        mutex = ctypes.create_string_buffer(64)
        ctypes.CDLL(None).pthread_mutex_lock(mutex)
        say("blocking")
        ctypes.CDLL(None).pthread_mutex_lock(mutex)  # No signal ends this wait.
    elif action == "until-exit":
        say("streaming")
        # How sse-starlette learns that its streams should end.
        while not getattr(
            getattr(signal.getsignal(signal.SIGTERM), "__self__", 0), "should_exit", 0
        ):
            await asyncio.sleep(0.01)
    elif action == "fork":
        context = multiprocessing.get_context("fork")
        is_running = context.Event()
        child = context.Process(target=lambda: (is_running.set(), time.sleep(30)))
        with warnings.catch_warnings(action="ignore"):  # Of forking beside threads.
            child.start()
        is_running.wait()
        child.terminate()
        child.join(5)
        child.kill()
        return child.exitcode
    elif action == "thread":
        threading.Thread(target=time.sleep, args=[60], name="poller", daemon=False).start()
    elif action.startswith("env/"):
        return os.environ.get(action[4:])
    return os.getpid()


app = make(act)
says_goodbye = make(act, shutdown=lambda: say("lifespan shut down"))
blocks_at_shutdown = make(act, shutdown=lambda: time.sleep(60))


def handle_signals():
    signal.signal(signal.SIGWINCH, lambda number, frame: say("plain handler"))
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, say, "loop's handler")


def with_signal_handlers():
    asyncio.get_running_loop()
    return make(act, handle_signals)


@contextlib.asynccontextmanager
async def signals_handled():
    handle_signals()
    yield


async def with_signal_handlers_once(scope, receive, send):
    async with loopgroup.asgi.once(signals_handled):
        await app(scope, receive, send)


with_signal_handlers_on_each = make(act, handle_signals)


def buggy_factory():
    return int("x")
