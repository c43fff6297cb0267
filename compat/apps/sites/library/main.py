"""FastAPI as its tutorials have it: an engine and a client in globals, and one in app.state."""

from __future__ import annotations

import contextlib
import os
from typing import Annotated

import redis.asyncio
from fastapi import Depends, FastAPI, Request
from pydantic import BaseModel
from sqlalchemy.ext.asyncio import AsyncSession

from . import storage


class Entry(BaseModel):
    name: str


@contextlib.asynccontextmanager
async def lifespan(app):
    async with redis.asyncio.from_url(os.environ["REDIS_URL"]) as app.state.cache:
        yield
    await storage.counters.aclose()
    await storage.engine.dispose()


async def open_session():
    async with storage.new_session() as session:
        yield session


Session = Annotated[AsyncSession, Depends(open_session)]
app = FastAPI(lifespan=lifespan)


@app.post("/entries")
async def add(entry: Entry, session: Session, request: Request) -> int:
    from library.storage import Book, Loan, counters

    book = Book(title=entry.name, loans=[Loan(reader=entry.name)])
    session.add(book)
    await session.commit()
    await counters.incr("entries")
    await request.app.state.cache.set(f"book {book.id}", entry.name)
    return book.id


@app.get("/entries/{number}")
async def read(number: int, session: Session, request: Request) -> Entry:
    book = await session.get_one(storage.Book, number)
    assert await request.app.state.cache.get(f"book {number}") == book.title.encode()
    return Entry(name=book.loans[0].reader)
