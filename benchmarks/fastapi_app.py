"""Twenty rows, validated and serialised by FastAPI: from memory, or from $DATABASE_URL."""

import contextlib
import datetime
import os

import asyncpg
from fastapi import FastAPI, Request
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


@app.get("/database", response_model=list[Item])
async def database(request: Request, limit: int = 20):
    found = await request.state.pool.fetch("SELECT * FROM items ORDER BY id LIMIT $1", limit)
    return [dict(row) for row in found]
