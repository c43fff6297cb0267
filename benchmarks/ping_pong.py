"""TCP ping-pong with both ends of 64 connections on each loop. It answers as common.answer().

usage: ping_pong.py protocol|tls|stream LIBRARY THREADS SPIN_STEPS CERTIFICATE
"""

import asyncio
import os
import queue
import socket
import ssl
import sys
import threading
import time

import anyio
from common import answer, loop_factory, spin

import loopgroup

CONNECTIONS = 64
BALL = os.urandom(1024)
style, library = sys.argv[1:3]
threads, steps = int(sys.argv[3]), int(sys.argv[4])
whistle = threading.Barrier(threads + 1)
deadline = 0.0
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
    while True:
        before = sum(player.hits for player in players)
        whistle.wait()  # This blocks the loop, so the game stands still between measurements.
        await asyncio.sleep(deadline - time.perf_counter())
        if any(player.misses for player in players):
            print("a message was damaged", file=sys.stderr, flush=True)
            os._exit(1)
        scores.put(sum(player.hits for player in players) - before)


def play_for(seconds):
    global deadline
    began = time.perf_counter()
    deadline = began + seconds
    whistle.wait(10)
    hits = sum(scores.get(timeout=seconds + 10) for _ in range(threads))
    return {"rate": hits / (time.perf_counter() - began)}


def options_of_each_end():
    if style != "tls":
        return {}, {}
    client, server = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
    )
    client.check_hostname, client.verify_mode = False, ssl.CERT_NONE  # Handshakes are not timed.
    server.load_cert_chain(sys.argv[5])
    return {"ssl": client, "server_hostname": "127.0.0.1"}, {"ssl": server}


async def play_protocols():
    loop, players = asyncio.get_running_loop(), []
    for_client, for_server = options_of_each_end()
    for client, server in socket_pairs():
        for sock in client, server:
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        first, second = Player(), Player()
        players += first, second
        await asyncio.gather(
            loop.create_connection(lambda p=first: p, sock=client, **for_client),
            loop.connect_accepted_socket(lambda p=second: p, server, **for_server)
            if for_server
            else loop.create_connection(lambda p=second: p, sock=server),  # rloop has only this.
        )
    for server in players[::2]:
        server.transport.write(BALL)
    await keep_score(players)


async def play_streams():
    loop = loopgroup.current_loop()
    streams = [(await loop.register(sock)).stream() for pair in socket_pairs() for sock in pair]
    players = [Player() for _ in streams]
    async with anyio.create_task_group() as tasks:
        for player, stream in zip(players, streams, strict=True):
            tasks.start_soon(player.play, stream)
        for stream in streams[::2]:
            await stream.send(BALL)
        await keep_score(players)


if library == "loopgroup":
    for each in loopgroup.EventLoopGroup(threads).loops:
        each.execute(play_streams if style == "stream" else play_protocols)
else:
    options = {"loop_factory": loop_factory(library)}
    for _ in range(threads):
        threading.Thread(None, asyncio.run, None, [play_protocols()], options, daemon=True).start()
answer(play_for)
os._exit(0)  # Closing is not measured, and some peers cannot close two loops at once.
