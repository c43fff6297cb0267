"""python-socketio, whose sessions and rooms are in memory."""

import socketio

sio = socketio.AsyncServer(async_mode="asgi")
app = socketio.ASGIApp(sio)


@sio.event
async def join(sid):
    await sio.enter_room(sid, "lobby")


@sio.event
async def say(sid, text):
    await sio.emit("said", text, room="lobby")


@sio.event
async def leave(sid):
    await sio.eio.disconnect(sio.manager.eio_sid_from_sid(sid, "/"))
