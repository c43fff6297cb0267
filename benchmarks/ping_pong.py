"""TCP ping-pong with both ends of 64 connections on each loop. Prints messages a second.

usage: ping_pong.py protocol|stream LIBRARY THREADS SPIN_STEPS SECONDS
"""

import asyncio
import json
import os
import queue
import socket
import sys
import threading
import time

import anyio
from common import loop_factory, spin

import loopgroup

CONNECTIONS, WARM_UP = 64, 0.2
BALL = os.urandom(1024)
style, library = sys.argv[1:3]
threads, steps, seconds = int(sys.argv[3]), int(sys.argv[4]), float(sys.argv[5])
all_connected = threading.Barrier(threads)
scores = queue.SimpleQueue()


def socket_pairs():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for _ in range(CONNECTIONS):
            yield socket.create_connection(listener.getsockname()), listener.accept()[0]


class Player(asyncio.Protocol):
    def __init__(self):
        self.hits = self.misses = 0

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        if data != BALL:
            self.misses += 1
        self.hits += 1
        if steps:
            spin(steps)
        self.transport.write(data)

    async def play(self, stream):
        async for data in stream:
            if data != BALL:
                self.misses += 1
            self.hits += 1
            await stream.send(data)


async def keep_score(players):
    await asyncio.sleep(WARM_UP)
    began, before = time.perf_counter(), sum(player.hits for player in players)
    await asyncio.sleep(seconds)
    hits = sum(player.hits for player in players) - before
    if any(player.misses for player in players):
        print("a message was damaged", file=sys.stderr, flush=True)
        os._exit(1)
    scores.put(hits / (time.perf_counter() - began))
    await asyncio.sleep(60)  # Keep playing, until every thread has its score.


async def play_protocols():
    loop, players = asyncio.get_running_loop(), []
    for pair in socket_pairs():
        for sock in pair:
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            players.append((await loop.create_connection(Player, sock=sock))[1])
    all_connected.wait()
    for server in players[::2]:
        server.transport.write(BALL)
    await keep_score(players)


async def play_streams():
    loop = loopgroup.current_loop()
    streams = [(await loop.register(sock)).stream() for pair in socket_pairs() for sock in pair]
    players = [Player() for _ in streams]
    all_connected.wait()
    async with anyio.create_task_group() as tasks:
        for player, stream in zip(players, streams, strict=True):
            tasks.start_soon(player.play, stream)
        for stream in streams[::2]:
            await stream.send(BALL)
        await keep_score(players)


if library == "loopgroup":
    for each in loopgroup.EventLoopGroup(threads).loops:
        each.execute(play_protocols if style == "protocol" else play_streams)
else:
    options = {"loop_factory": loop_factory(library)}
    for _ in range(threads):
        threading.Thread(None, asyncio.run, None, [play_protocols()], options, daemon=True).start()
print(json.dumps({"rate": sum(scores.get(timeout=30) for _ in range(threads))}), flush=True)
os._exit(0)  # Closing is not measured, and some peers cannot close two loops at once.
