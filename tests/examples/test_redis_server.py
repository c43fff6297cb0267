import subprocess

import pytest
from example_servers import connect, listening, read_to_eof
from programs import program


@pytest.mark.needs("redis-cli", "redis-benchmark")
def test_redis_cli_and_redis_benchmark_lose_no_increment():
    def run(name, arguments, script=None):
        command = [program(name), "-h", "127.0.0.1", "-p", str(port), *arguments.split()]
        options = {"capture_output": True, "text": True, "timeout": 30, "check": True}
        return subprocess.run(command, input=script, **options).stdout

    with listening("redis_server.py") as (_, port):
        script = "ping\nset k v\nget k\nincr n\ndel k n none\nget k\n"
        assert run("redis-cli", "", script) == "PONG\nOK\nv\n1\n2\n\n"
        assert "not an integer" in run("redis-cli", "", "set k v\nincr k\n")
        run("redis-benchmark", "-q -P 16 -c 8 -n 1024 -t ping,set,get")
        run("redis-benchmark", "-q -P 16 -c 8 -n 16000 incr counter")
        assert run("redis-cli", "get counter") == "16000\n"


def test_oversized_commands_get_an_error_and_are_cut_off():
    with listening("redis_server.py") as (_, port):
        for attempt in (b"x" * 4096, b"*1\r\n$4294967296\r\n", b"*99999\r\n", b"*1\r\n$-1\r\n"):
            with connect(port) as sock:
                sock.sendall(b"PING\r\n" + attempt)
                assert read_to_eof(sock).startswith(b"+PONG\r\n-ERR Protocol error")
