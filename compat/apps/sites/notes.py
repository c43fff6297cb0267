"""Litestar, with a pool and a client that its lifespan keeps in app.state."""

from __future__ import annotations

import contextlib
import dataclasses
import os

import asyncpg
import redis.asyncio
from litestar import Litestar, get, post
from litestar.datastructures import State
from litestar.params import FromPath


@dataclasses.dataclass
class Entry:
    name: str


@contextlib.asynccontextmanager
async def connections(app):
    async with (
        asyncpg.create_pool(os.environ["DATABASE_URL"], min_size=1, max_size=4) as app.state.pool,
        redis.asyncio.from_url(os.environ["REDIS_URL"]) as app.state.counters,
    ):
        yield


@post("/entries", status_code=200)
async def add(data: Entry, state: State) -> int:
    await state.counters.incr("entries")
    return await state.pool.fetchval(
        "INSERT INTO books (title) VALUES ($1) RETURNING id", data.name
    )


@get("/entries/{number:int}")
async def read(number: FromPath[int], state: State) -> Entry:
    return Entry(await state.pool.fetchval("SELECT title FROM books WHERE id = $1", number))


app = Litestar([add, read], lifespan=[connections])
