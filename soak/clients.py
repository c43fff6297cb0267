"""The soak's clients, on the stock asyncio loop. usage: clients.py CONNECTIONS SECONDS PORT..."""

import asyncio
import collections
import random
import socket
import struct
import sys
import time

connections, seconds, ports = int(sys.argv[1]), float(sys.argv[2]), list(map(int, sys.argv[3:]))
deadline = time.monotonic() + seconds
done = collections.Counter()


async def one_connection(chance):
    reader, writer = await asyncio.open_connection("127.0.0.1", chance.choice(ports))
    try:
        while time.monotonic() < deadline:
            habit = chance.random()
            message = chance.randbytes(2_000_000 if habit < 0.0003 else chance.randint(1, 2000))
            writer.write(message)
            if habit < 0.0003:
                done["slow reads"] += 1
                await asyncio.sleep(1)
            elif habit > 0.98:
                done["resets"] += 1
                no_linger = struct.pack("ii", 1, 0)
                writer.get_extra_info("socket").setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, no_linger
                )
                return
            async with asyncio.timeout(60):
                assert await reader.readexactly(len(message)) == message, "wrong bytes"
            done["bytes"] += len(message)
            done["round trips"] += 1
            await asyncio.sleep(chance.uniform(0, 4))
        writer.write(b"goodbye")
        writer.write_eof()
        async with asyncio.timeout(60):
            assert await reader.read() == b"goodbye", "wrong bytes at the end"
    finally:
        writer.transport.abort()


async def client(seed):
    chance = random.Random(seed)
    await asyncio.sleep(chance.uniform(0, min(4, seconds / 4)))
    while time.monotonic() < deadline:
        await one_connection(chance)


async def main():
    async with asyncio.TaskGroup() as clients:
        for seed in range(connections):
            clients.create_task(client(seed))
    print(f"{connections} clients: {dict(done)}")


asyncio.run(main())
