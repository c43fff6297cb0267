"""What the HTTP cases need beside a server: a database, and a look at the first answer."""

import contextlib
import http.client
import json
import sqlite3
import time

from compat.apps import servers

ITEMS = """
CREATE TABLE items (id int PRIMARY KEY, name text, price float8, added date);
INSERT INTO items
SELECT n, 'item ' || n, n * 1.5, date '2019-12-31' + n FROM generate_series(1, 1000) AS n;
ANALYZE items;
"""
SQLITE_ITEMS = """
CREATE TABLE IF NOT EXISTS items (id integer PRIMARY KEY, name text, price real, added text);
WITH RECURSIVE series(n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM series WHERE n < 1000)
INSERT OR IGNORE INTO items
SELECT n, 'item ' || n, n * 1.5, date('2019-12-31', n || ' days') FROM series;
"""

_running = []


@contextlib.contextmanager
def database():
    """Nested calls share one, so that the servers that are compared read the same database."""
    if _running:
        yield _running[0]
        return
    with servers.postgres() as url:
        servers.run_sql(url, ITEMS)
        _running.append(url)
        try:
            yield url
        finally:
            _running.clear()


def sqlite_file(folder):
    """The same rows as in the other database."""
    path = folder / "items.sqlite"
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(SQLITE_ITEMS)
    return str(path)


def has_twenty_rows(body):
    return json.loads(body) == [
        {"id": n, "name": f"item {n}", "price": n * 1.5, "added": f"2020-01-{n:02}"}
        for n in range(1, 21)
    ]


def first_answer(server, port, path):
    deadline = time.monotonic() + 30
    while server.poll() is None and time.monotonic() < deadline:
        with (
            contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as client,
            contextlib.suppress(ConnectionError),
        ):
            client.request("GET", path)
            return client.getresponse().read()
        time.sleep(0.02)
    raise SystemExit(f"{server.args} did not start")
