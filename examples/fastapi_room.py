"""A WebSocket chat room whose members are spread over every loop.

    loopgroup asgi fastapi_room:app --app-dir examples --loops 2
    python -m websockets ws://127.0.0.1:8000/room/ada

Each loop keeps its own members, so nothing here needs a lock: a message goes to the loops,
and each hands it to the members that it owns.
"""

import contextlib

import anyio
from fastapi import FastAPI, WebSocket, WebSocketDisconnect, status

import loopgroup

BACKLOG = 64  # Messages that a member may fall behind before it is dropped.
MAX_LENGTH = 4096

app = FastAPI()


class Member:
    """Its own loop's thread only."""

    def __init__(self, outbox, presence):
        self.outbox = outbox
        self.presence = presence
        self.close_code = None

    def drop(self, close_code):
        self.close_code = close_code
        self.presence.cancel()


members = loopgroup.LoopLocal(set)


def deliver(message):
    for member in members.get():
        try:
            member.outbox.send_nowait(message)
        except anyio.WouldBlock:
            member.drop(status.WS_1013_TRY_AGAIN_LATER)


async def broadcast(message):
    # Waiting for the loops, though never for a member, keeps a sender from flooding their queues.
    for loop in loopgroup.current_group().loops:
        await loop.run(deliver, message)


async def forward(messages, websocket):
    # The reader hears of a disconnection too, and ends the membership.
    with contextlib.suppress(WebSocketDisconnect):
        async for message in messages:
            await websocket.send_json(message)


async def listen(websocket, name, member):
    while (event := await websocket.receive())["type"] == "websocket.receive":
        text = event.get("text")
        if text is None:
            return member.drop(status.WS_1003_UNSUPPORTED_DATA)
        if len(text) > MAX_LENGTH:
            return member.drop(status.WS_1009_MESSAGE_TOO_BIG)
        await broadcast({"from": name, "text": text})


@app.websocket("/room/{name}")
async def room(websocket: WebSocket, name: str):
    await websocket.accept()
    outbox, messages = anyio.create_memory_object_stream(BACKLOG)
    with outbox, messages:
        async with anyio.create_task_group() as tasks:
            member = Member(outbox, tasks.cancel_scope)
            members.get().add(member)
            try:
                outbox.send_nowait({"welcome": name, "loop": loopgroup.current_loop().index})
                tasks.start_soon(forward, messages, websocket)
                await listen(websocket, name, member)
            finally:
                members.get().remove(member)
                tasks.cancel_scope.cancel()
    if member.close_code is not None:
        # One that has stopped reading may never make room for this either.
        with anyio.move_on_after(5), contextlib.suppress(WebSocketDisconnect):
            await websocket.close(member.close_code)


@app.get("/")
async def census():
    """How many members each loop has."""
    loops = loopgroup.current_group().loops
    return {"members": [await loop.run(lambda: len(members.get())) for loop in loops]}
