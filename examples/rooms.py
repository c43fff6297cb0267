"""Rooms over websockets. Every loop takes clients, and each room belongs to one loop.

pip install websockets
python examples/rooms.py saves/ --port 8765
websockets ws://127.0.0.1:8765/lobby    # Each message is a click. Each tick tells the total.
"""

import argparse
import asyncio
import contextlib
import functools
import pathlib
import re
import signal

import anyio
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode

import loopgroup

TICK = 0.05


class Room:
    """Only its own loop touches `clicks`, so it needs no lock. Any loop may subscribe."""

    def __init__(self, file: pathlib.Path):
        self.file = file
        self.clicks = int(file.read_text()) if file.exists() else 0
        self.totals = loopgroup.Broadcast[int](1, slow="drop_oldest")

    def click(self):
        self.clicks += 1

    def save(self):
        draft = self.file.with_suffix(".new")
        draft.write_text(str(self.clicks))
        draft.replace(self.file)


class Shard:
    """The rooms that one loop owns. They stay in memory until the end."""

    def __init__(self, folder: pathlib.Path):
        self.folder = folder
        self.rooms: list[Room] = []
        self.loads: dict[str, asyncio.Task[Room]] = {}

    async def get(self, name: str) -> Room:
        if name not in self.loads:
            self.loads[name] = asyncio.create_task(self.load(name))
        return await asyncio.shield(self.loads[name])  # One who gives up leaves it to the rest.

    async def load(self, name: str) -> Room:
        print(f"loading {name}\n", end="", flush=True)
        try:
            room = await anyio.to_thread.run_sync(Room, self.folder / name)
        except Exception:
            del self.loads[name]  # The next to ask tries again.
            raise
        self.rooms.append(room)
        return room

    def tick(self):
        for room in self.rooms:
            room.totals.publish(room.clicks)


@contextlib.asynccontextmanager
async def open_shard(folder: pathlib.Path):
    shard = Shard(folder)
    ticking = loopgroup.current_loop().schedule_at_fixed_rate(0, TICK, shard.tick, missed="skip")
    yield shard
    ticking.cancel()
    for room in shard.rooms:
        await anyio.to_thread.run_sync(room.save)


async def visit(shards: loopgroup.PerLoop[Shard], patience: float, websocket):
    name = websocket.request.path[1:]
    if not re.fullmatch(r"[a-z0-9]{1,32}", name):
        return await websocket.close(CloseCode.POLICY_VIOLATION, "no such room")
    owner = loopgroup.current_group().loop_for(name)
    try:
        with anyio.fail_after(patience):
            room = await owner.run(lambda: shards.get().get(name))
    except TimeoutError:
        return await websocket.close(CloseCode.TRY_AGAIN_LATER, "the room is still loading")

    async def tell_totals():
        with room.totals.subscribe() as totals, contextlib.suppress(ConnectionClosed):
            async for total in totals:
                await websocket.send(str(total))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(tell_totals)
        with contextlib.suppress(ConnectionClosed):
            async for _ in websocket:
                await owner.run(room.click)
        tasks.cancel_scope.cancel()


async def main(options):
    options.folder.mkdir(exist_ok=True)
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with (
            loopgroup.EventLoopGroup(options.loops) as group,
            group.open_per_loop(lambda: open_shard(options.folder)) as shards,
            anyio.create_task_group() as tasks,
        ):
            handler = functools.partial(visit, shards, options.patience)
            server = await tasks.start(
                group.serve_per_loop, lambda sock: serve(handler, sock=sock), options.port
            )
            print(f"listening on port {server.port}", flush=True)
            await anext(signals)
            await server.drain(15)  # No click comes after this, and then the shards save.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Rooms over websockets, on every loop.")
    parser.add_argument("folder", type=pathlib.Path, help="where rooms are saved")
    parser.add_argument("--port", type=int, default=8765)
    parser.add_argument("--loops", type=int)
    parser.add_argument("--patience", type=float, default=5, help="seconds to wait for a room")
    anyio.run(main, parser.parse_args())
