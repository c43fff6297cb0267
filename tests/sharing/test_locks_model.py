"""Tasks on two loops and a trio host use the four primitives at random, and are cancelled."""

import asyncio
import random
import sys
import threading

import anyio
import anyio.lowlevel
import pytest
import trio
from support import BACKSTOP

import loopgroup

TASKS_IN_EACH_PLACE, ROUNDS = 3, 60


class Guarded:
    """A primitive, and a count of who is inside that does not rely on it."""

    def __init__(self, primitive, room):
        self.primitive, self.room = primitive, room
        self._lock = threading.Lock()
        self.inside = self.visits = 0

    async def visit(self, chance):
        if chance.random() < 0.1:
            try:
                self.primitive.acquire_nowait()
            except anyio.WouldBlock:
                return
        else:
            await self.primitive.acquire()
        try:
            with self._lock:
                self.inside += 1
                self.visits += 1
                assert self.inside <= self.room
            for _ in range(chance.randrange(3)):
                await anyio.lowlevel.checkpoint()
        finally:
            with self._lock:
                self.inside -= 1
            self.primitive.release()


class Gate:
    """Each task that passes sets the event that the one before it waits for."""

    def __init__(self):
        self._lock = threading.Lock()
        self._last = loopgroup.Event()

    def swap(self):
        event = loopgroup.Event()
        with self._lock:
            previous, self._last = self._last, event
        previous.set()
        return event

    async def visit(self, chance):
        event = self.swap()
        await event.wait()
        assert event.is_set()


async def disturbed(visit, chance, is_asyncio):
    """Half are left alone, so that a lost wake-up hangs."""
    how, steps = (
        chance.choice(["not", "not", "not", "scope", "deadline", "task"]),
        chance.randrange(6),
    )
    if how == "task" and is_asyncio:
        task = asyncio.create_task(visit(chance))
        for _ in range(steps + 1):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled() or task.result()
    with anyio.move_on_after(steps / 5000 if how == "deadline" else None):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(visit, chance)
            if how == "scope":
                for _ in range(steps):
                    await anyio.lowlevel.checkpoint()
                tasks.cancel_scope.cancel()


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("seed", range(4))
def test_nobody_gets_in_without_room_and_nothing_is_lost(make_group, seed):
    lock, semaphore = loopgroup.Lock(fast_acquire=seed % 2), loopgroup.Semaphore(2, max_value=2)
    limiter, gate = loopgroup.CapacityLimiter(3), Gate()
    guarded = [Guarded(lock, 1), Guarded(semaphore, 2), Guarded(limiter, 3)]

    async def work(number, is_asyncio):
        chance = random.Random(f"{seed} {number}")
        for _ in range(ROUNDS):
            limiter.total_tokens = chance.randint(1, 3)
            visit = chance.choice([*guarded, gate]).visit
            await disturbed(visit, random.Random(chance.random()), is_asyncio)

    async def keep_the_gate_moving():
        while True:  # For the last to arrive. It never sets an event twice, so hides no loss.
            await trio.sleep(0.002)
            gate.swap()

    async def main():
        async with make_group(wrong_thread="raise") as group, trio.open_nursery() as outer:
            outer.start_soon(keep_the_gate_moving)
            with trio.fail_after(3 * BACKSTOP):
                async with trio.open_nursery() as tasks:
                    for number in range(TASKS_IN_EACH_PLACE):
                        tasks.start_soon(work, (number, "host"), False)
                        for loop in group.loops:
                            tasks.start_soon(loop.run, work, (number, loop.index), True)
            outer.cancel_scope.cancel()

    trio.run(main)
    assert (lock.locked(), semaphore.value, limiter.borrowed_tokens) == (False, 2, 0)
    assert (lock.statistics().owner, limiter.statistics().borrowers) == (None, ())
    for each in guarded:
        assert each.primitive.statistics().tasks_waiting == 0
        assert each.visits > ROUNDS / 2
