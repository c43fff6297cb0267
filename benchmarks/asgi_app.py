"""A bare ASGI app, so that the server is what is measured. SPIN_STEPS sets its work."""

import os

from common import spin

STEPS = int(os.environ.get("SPIN_STEPS", 0))
BODY = b"Hello, world"
HEADERS = [(b"content-type", b"text/plain"), (b"content-length", b"%d" % len(BODY))]


async def app(scope, receive, send):
    if scope["type"] == "http":
        if STEPS:
            spin(STEPS)
        await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
        await send({"type": "http.response.body", "body": BODY})
