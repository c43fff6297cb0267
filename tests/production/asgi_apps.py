"""Apps for the command line's tests. They use no framework, so that they start quickly."""

import asyncio
import json
import os
import sys
import time

import loopgroup


def say(text):
    os.write(sys.stdout.fileno(), f"{text}\n".encode())  # One write, as loops speak at once.


async def app(scope, receive, send):
    index = loopgroup.current_loop().index
    if scope["type"] == "lifespan":
        for phase in ("startup", "shutdown"):
            await receive()
            say(f"{phase} {index}")
            await send({"type": f"lifespan.{phase}.complete"})
        return
    if scope["path"] == "/block":
        time.sleep(30)
    if scope["path"] == "/upload":
        say("reading")
    while (await receive()).get("more_body"):
        pass
    body = f"{os.getpid()} {index} {scope['scheme']} {(scope['client'] or '-')[0]}".encode()
    headers = [(b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def make_app():
    return app


async def fails_to_start(scope, receive, send):
    await receive()
    await send({"type": "lifespan.startup.failed", "message": "no database\nat all"})


async def never_starts(scope, receive, send):
    say("starting")
    await asyncio.Event().wait()


async def shuts_down_slowly(scope, receive, send):
    await receive()
    await send({"type": "lifespan.startup.complete"})
    await receive()
    await asyncio.sleep(0.5)
    await send({"type": "lifespan.shutdown.complete"})


async def tells_addresses(scope, receive, send):
    text = json.dumps([scope["client"], scope["server"]])
    if scope["type"] == "websocket":
        await send({"type": "websocket.accept"})
        await send({"type": "websocket.send", "text": text})
    else:
        headers = [(b"content-length", b"%d" % len(text))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": text.encode()})
