"""A Python whose asyncio has renamed a private name loses one feature, and says so once."""

import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import asyncio, loopgroup

async def shout(reader, writer):
    writer.write((await reader.readline()).upper())
    writer.close()

async def talk():
    aio = asyncio.get_running_loop()
    await asyncio.to_thread(int)
    datagrams, _ = await aio.create_datagram_endpoint(asyncio.DatagramProtocol, ("127.0.0.1", 0))
    datagrams.abort()
    async with await asyncio.start_server(shout, "127.0.0.1", 0) as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        writer.write(b"hello\\n")
        reply = await reader.read()
        writer.close()
    return reply

with loopgroup.EventLoopGroup(2) as group:
    print(group.submit(talk).result(10))
"""
NAMES = [
    "_SelectorDatagramTransport",
    "_UnixReadPipeTransport",
    "_accept_connection",
    "_attach",
    "_ensure_fd_no_transport",
    "_executor_shutdown_called",
    "_format_handle",
    "_make_socket_transport",
    "_ssock",
]


@pytest.mark.parametrize("name", NAMES)
def test_a_group_still_serves(name, tmp_path):
    (tmp_path / "asyncio").mkdir()
    for module in Path(asyncio.__file__).parent.glob("*.py"):
        renamed = re.sub(rf"\b{name}\b", f"{name}_renamed", module.read_text())
        (tmp_path / "asyncio" / module.name).write_text(renamed)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True, timeout=30
    )
    assert done.stdout == "b'HELLO\\n'\n", done.stderr
    (line,) = done.stderr.splitlines()
    assert f"({name})" in line
