"""sse-starlette over Redis's pub/sub. It can be shared: each lifespan yields a client."""

import contextlib
import os

import redis.asyncio
from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route


@contextlib.asynccontextmanager
async def lifespan(app):
    async with redis.asyncio.from_url(os.environ["REDIS_URL"], decode_responses=True) as client:
        yield {"redis": client}


async def follow(request):
    async def events():
        async with request.state.redis.pubsub() as subscription:
            await subscription.subscribe("news")
            async for message in subscription.listen():
                yield {"data": "ready" if message["type"] == "subscribe" else message["data"]}

    return EventSourceResponse(events())


async def publish(request):
    return JSONResponse(await request.state.redis.publish("news", await request.body()))


app = Starlette(
    routes=[Route("/news", follow), Route("/news", publish, methods=["POST"])], lifespan=lifespan
)
