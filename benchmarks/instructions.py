"""Instructions that a server spends on one short connection, as counted by valgrind's callgrind.

Unlike a time, this count hardly depends on what else is running. It leaves out the kernel.
"""

import argparse
import contextlib
import re
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SERVER = Path(__file__).with_name("echo_server.py")
CASES = ["protocol:uvloop", "protocol:loopgroup", "pipeline:asyncio", "stream:asyncio"]
MESSAGE = bytes(1024)
AT_ONCE, WARM_UP, ROUNDS = 32, 10, 40


def exchange(port):
    """As the load generator does: connect, echo one message, and reset."""
    with contextlib.ExitStack() as stack:
        address = ("127.0.0.1", port)
        socks = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(AT_ONCE)]
        for sock in socks:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            sock.sendall(MESSAGE)
        for sock in socks:
            if sock.recv(2 * len(MESSAGE)) != MESSAGE:
                raise SystemExit("the server's reply is wrong")


def wait_for(port):
    for _ in range(1200):
        with contextlib.suppress(ConnectionRefusedError):
            return exchange(port)
        time.sleep(0.1)
    raise SystemExit("the server did not start")


def count(python, case, profile):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    valgrind = ["valgrind", "-q", "--tool=callgrind", "--instr-atstart=no"]
    command = [*valgrind, f"--callgrind-out-file={profile}", python, SERVER, *case.split(":")]
    with subprocess.Popen([*command, str(port)]) as server:

        def control(*flags):
            call = ["callgrind_control", *flags, str(server.pid)]
            subprocess.run(call, check=True, capture_output=True)

        try:
            wait_for(port)
            control("--instr=on")
            for rounds, flag in [(WARM_UP, "--zero"), (ROUNDS, "--dump")]:
                for _ in range(rounds):
                    exchange(port)
                control(flag)
        finally:
            server.kill()
    total = re.search(r"^totals: (\d+)", Path(f"{profile}.1").read_text(), re.MULTILINE)
    return int(total[1]) // (AT_ONCE * ROUNDS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help="STYLE:LIBRARY, of echo_server.py")
    parser.add_argument("--python", default=sys.executable, help="the server's interpreter")
    parser.add_argument("--profiles", help="a folder in which to keep callgrind's files")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for case in options.cases:
            profile = Path(options.profiles or scratch, case.replace(":", "-"))
            print(f"{case:20} {count(options.python, case, profile):8,}", flush=True)


if __name__ == "__main__":
    main()
