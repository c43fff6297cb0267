"""Twenty rows, validated and serialised by FastAPI: from memory, $SQLITE_FILE or $DATABASE_URL."""

import contextlib
import datetime
import os
import queue
import sqlite3
from typing import Annotated

import asyncpg
from fastapi import Depends, FastAPI, Request
from pydantic import BaseModel

ROWS = [
    {"id": n, "name": f"item {n}", "price": n * 1.5, "added": datetime.date(2020, 1, n)}
    for n in range(1, 21)
]


class Item(BaseModel):
    id: int
    name: str
    price: float
    added: datetime.date


@contextlib.asynccontextmanager
async def lifespan(app):
    if "DATABASE_URL" not in os.environ:
        yield {}
        return
    async with asyncpg.create_pool(os.environ["DATABASE_URL"], min_size=4, max_size=4) as pool:
        yield {"pool": pool}


app = FastAPI(lifespan=lifespan)


@app.get("/rows", response_model=list[Item])
async def rows(limit: int = 20):
    return ROWS[:limit]


idle_connections = queue.SimpleQueue()


def sqlite_connection():
    """Lent from a pool, as an ORM's session is."""
    try:
        connection = idle_connections.get_nowait()
    except queue.Empty:
        connection = sqlite3.connect(os.environ["SQLITE_FILE"], check_same_thread=False)
        connection.row_factory = sqlite3.Row
    try:
        yield connection
    finally:
        idle_connections.put(connection)


@app.get("/sqlite", response_model=list[Item])
def sqlite(connection: Annotated[sqlite3.Connection, Depends(sqlite_connection)], limit: int = 20):
    found = connection.execute("SELECT * FROM items ORDER BY id LIMIT ?", (limit,))
    return [dict(row) for row in found]


@app.get("/database", response_model=list[Item])
async def database(request: Request, limit: int = 20):
    found = await request.state.pool.fetch("SELECT * FROM items ORDER BY id LIMIT $1", limit)
    return [dict(row) for row in found]
