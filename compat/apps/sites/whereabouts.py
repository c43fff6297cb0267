"""FastAPI, saying which process and which kind of loop served it."""

import asyncio
import os

from fastapi import Depends, FastAPI

app = FastAPI()


async def loop_module():
    return type(asyncio.get_running_loop()).__module__


@app.get("/")
def home(module: str = Depends(loop_module)):
    return [os.getpid(), module]
