"""Apps on popular frameworks, on a real PostgreSQL and Redis, in each mode that suits them."""

import concurrent.futures
import contextlib
import json
import re
import signal
import time

import pytest
import redis
import servers
from processes import asgi, ask, connect, get
from servers import SITES
from support import BACKSTOP, block_until
from websockets.sync.client import connect as open_websocket

CLIENTS, ROUNDS = 8, 25
MODES = {
    "one loop": ["--loops", 1],
    "workers": ["--workers", 2],
    "app per loop": ["--loops", 2, "--app-per-loop"],
    "shared": ["--loops", 2],
}
SCHEMA = """
CREATE TABLE books (id serial PRIMARY KEY, title text NOT NULL);
CREATE TABLE loans (id serial PRIMARY KEY, book_id int REFERENCES books, reader text NOT NULL);
"""


@pytest.fixture(scope="session")
def urls():
    with servers.postgres() as database, servers.redis() as cache:
        servers.run_sql(database, SCHEMA)
        yield {"DATABASE_URL": database, "REDIS_URL": cache}


@pytest.fixture
def cache(urls):
    servers.run_sql(urls["DATABASE_URL"], "TRUNCATE books, loans")
    with redis.from_url(urls["REDIS_URL"]) as client:
        client.set("entries", 0)
        yield client


@contextlib.contextmanager
def serving(app, mode, urls):
    """The block fails unless the process ends well, with no complaint on the way."""
    flags = [*MODES[mode], "--port", 0, "--no-access-log"]
    with asgi(app, *flags, cwd=SITES, env=urls) as process:
        try:
            yield process, process.port()
        finally:
            if process.poll() is None:
                process.terminate()
            status = process.finish()
            print(process.output)
    assert status == 0
    assert not re.search("WARNING|ERROR|Warning|Traceback", process.output)


def write_and_read_back(port, client, goes_on):
    with connect(port) as connection:
        count = 0
        while goes_on(count):
            entry = {"name": f"{client} {count}"}
            headers = {"content-type": "application/json"}
            number = ask(connection, "POST", "/entries", body=json.dumps(entry), headers=headers)
            assert json.loads(ask(connection, path=f"/entries/{number}")) == entry
            count += 1
    return count


def check_entries(port, urls, cache, goes_on=lambda count: count < ROUNDS):
    with concurrent.futures.ThreadPoolExecutor(CLIENTS) as threads:
        total = sum(threads.map(lambda n: write_and_read_back(port, n, goes_on), range(CLIENTS)))
    stored = servers.run_sql(urls["DATABASE_URL"], "SELECT count(*) FROM books")
    assert int(stored) == int(cache.get("entries")) == total > 0


@pytest.mark.parametrize("mode", ["one loop", "workers", "app per loop"])
@pytest.mark.parametrize("app", ["library.main:app", "notes:app"], ids=["fastapi", "litestar"])
def test_an_app_with_connections_in_globals_and_app_state(app, mode, urls, cache):
    with serving(app, mode, urls) as (_, port):
        check_entries(port, urls, cache)


def test_a_restart_under_database_load_loses_and_repeats_nothing(urls, cache):
    with (
        serving("library.main:app", "workers", urls) as (process, port),
        concurrent.futures.ThreadPoolExecutor(1) as reader,
    ):
        process.send_signal(signal.SIGHUP)
        both_gone = reader.submit(process.expect, r"(?s)(process \d+ stopped.*){2}")
        deadline = time.monotonic() + 60
        check_entries(
            port, urls, cache, lambda _: not both_gone.done() and time.monotonic() < deadline
        )
        both_gone.result()


@pytest.mark.parametrize("app", ["library.main:app", "notes:app"], ids=["fastapi", "litestar"])
def test_sharing_such_an_app_is_warned_of(app, urls):
    with asgi(app, *MODES["shared"], "--port", 0, cwd=SITES, env=urls) as process:
        process.port()
    assert re.search(r"overwrote app\.state\..*--app-per-loop", process.output)


@pytest.mark.parametrize("mode", ["one loop", "workers", "shared"])
def test_django_with_channels(mode, urls, cache):
    with serving("polls.asgi:app", mode, urls) as (_, port), contextlib.ExitStack() as stack:
        check_entries(port, urls, cache)
        url = f"ws://127.0.0.1:{port}/"
        members = [stack.enter_context(open_websocket(url, proxy=None)) for _ in range(6)]
        for number in range(60):
            members[number % len(members)].send(str(number))
            assert [member.recv(BACKSTOP) for member in members] == [str(number)] * len(members)


def next_event(response):
    while not (line := response.readline()).startswith(b"data: "):
        assert line, "the stream ended"
    return line.removeprefix(b"data: ").strip().decode()


@pytest.mark.parametrize("mode", MODES)
def test_sse_starlette_streams_and_ends_its_streams_at_sigterm(mode, urls, cache):
    block_until(lambda: not cache.pubsub_channels("news"))
    with serving("ticker:app", mode, urls) as (process, port), contextlib.ExitStack() as stack:
        streams = []
        for _ in range(4):
            connection = stack.enter_context(connect(port))
            connection.request("GET", "/news")
            streams.append(connection.getresponse())
            assert next_event(streams[-1]) == "ready"
        for number in range(50):
            assert get(port, method="POST", path="/news", body=str(number)) == str(len(streams))
            assert [next_event(stream) for stream in streams] == [str(number)] * len(streams)
        process.terminate()
        process.wait(BACKSTOP)  # With every stream still open at our end.


@pytest.mark.parametrize(
    "http", [["h11"], ["httptools"], ["zttp"], ["zttp", "--http2"]], ids=" ".join
)
def test_a_drain_serves_the_first_request_of_a_new_connection_on_every_protocol(http):
    with asgi("asgi_apps:app", "--port", 0, "--http", *http) as process:
        with connect(process.port()) as new, connect(process.port()) as idle:
            new.connect()
            ask(idle)
            process.terminate()
            assert idle.sock.recv(1) == b""
            assert ask(new).startswith(str(process.pid))
        assert process.finish() == 0
