"""Random programs of nested scopes and task groups, and what they raise and catch.

They run on a clock that jumps whenever the loop is idle, so that a run takes no time and many
things happen at the same instant.
"""

import asyncio
import math
import random

import anyio
import anyio.lowlevel

import loopgroup
from loopgroup._aio.private import AsyncioLoop
from loopgroup._selectors.choice import selector_opener
from loopgroup._turn.turn import Turn

SPINNING = 150
LEAVES = {
    "sleep": 6,
    "native_sleep": 2,
    "checkpoint": 4,
    "checkpoint_if_cancelled": 1,
    "shielded_checkpoint": 1,
    "cancel": 5,
    "set_shield": 2,
    "set_deadline": 2,
    "task_cancel": 2,
    "fail": 1,
    "look": 2,
    "lock": 1,
    "wait": 1,
    "set": 1,
}
BLOCKS = {"scope": 6, "timeout": 1, "clean_up": 3, "swallow": 1, "catch": 1, "start": 4}
GROUPS = {"group": 5, "native_group": 1}


def generate(seed):
    """A step is its number, its kind, three small random numbers, and its blocks of steps."""
    chance, numbers = random.Random(seed), iter(range(10**6))

    def block(depth):
        return [step(depth) for _ in range(chance.randint(1, 3))]

    def step(depth):
        nests = chance.random() < (1, 0.7, 0.5, 0.3, 0)[depth]
        kinds = {**BLOCKS, **GROUPS} if nests else LEAVES
        [kind] = chance.choices(list(kinds), list(kinds.values()))
        count = chance.randint(2, 4) if kind in GROUPS else 2 if kind == "clean_up" else nests
        blocks = [block(depth + 1) for _ in range(count)]
        return next(numbers), kind, [chance.randrange(12) for _ in range(3)], blocks

    return block(0)


def describe(error):
    if isinstance(error, BaseExceptionGroup):
        return sorted(map(repr, map(describe, error.exceptions)))
    if isinstance(error, asyncio.CancelledError):
        return "scope" if str(error).startswith("Cancelled via cancel scope ") else "Task.cancel"
    return repr(error)


class Run:
    """Each `do_` method is a kind of step. `make` gives each scope and task group."""

    def __init__(self, make, log):
        self.make = make
        self.log = log
        self.scopes, self.tasks, self.groups = [], [], []
        self.lock, self.event = anyio.Lock(), anyio.Event()

    async def block(self, steps):
        for number, kind, (a, b, c), blocks in steps:
            try:
                seen = await getattr(self, f"do_{kind}")(a, b, c, *blocks)
            except BaseException as error:
                self.log[number] = kind, anyio.current_time(), "raised", describe(error)
                raise
            self.log[number] = kind, anyio.current_time(), "gave", seen

    async def task(self, steps):
        self.tasks.append(asyncio.current_task())
        await self.block(steps)

    def pick(self, among, number):
        return among[-1 - number % len(among)]

    async def do_sleep(self, a, b, c):
        await anyio.sleep(a % 4)

    async def do_native_sleep(self, a, b, c):
        await asyncio.sleep(a % 4)

    async def do_checkpoint(self, a, b, c):
        await anyio.lowlevel.checkpoint()

    async def do_checkpoint_if_cancelled(self, a, b, c):
        await anyio.lowlevel.checkpoint_if_cancelled()

    async def do_shielded_checkpoint(self, a, b, c):
        await anyio.lowlevel.cancel_shielded_checkpoint()

    async def do_cancel(self, a, b, c):
        self.pick(self.scopes, a % 4).cancel()

    async def do_set_shield(self, a, b, c):
        self.pick(self.scopes, a % 4).shield = b < 4

    async def do_set_deadline(self, a, b, c):
        scope, deadline = (
            self.pick(self.scopes, a % 4),
            anyio.current_time() + (0, 1, 2, math.inf)[b % 4],
        )
        if scope.deadline != deadline:  # Under anyio's own, that would change its place in a tie.
            scope.deadline = deadline

    async def do_task_cancel(self, a, b, c):
        task = self.pick(self.tasks, a)
        if task is not asyncio.current_task():
            task.cancel()

    async def do_fail(self, a, b, c):
        raise ValueError(a)

    async def do_look(self, a, b, c):
        pending = anyio.get_current_task().has_pending_cancellation()
        return anyio.current_effective_deadline(), pending

    async def do_lock(self, a, b, c):
        async with self.lock:
            await anyio.sleep(a % 2)

    async def do_wait(self, a, b, c):
        with anyio.move_on_after(3):
            await self.event.wait()

    async def do_set(self, a, b, c):
        self.event.set()

    async def do_scope(self, a, b, c, body):
        scope = self.make(anyio.CancelScope)
        scope.deadline = anyio.current_time() + (a % 4 if a < 8 else math.inf)
        scope.shield = b < 3
        if c == 0:
            scope.cancel()
        self.scopes.append(scope)
        with scope:
            await self.block(body)
        return scope.cancel_called, scope.cancelled_caught

    async def do_timeout(self, a, b, c, body):
        async with asyncio.timeout(a % 4):
            await self.block(body)

    async def do_clean_up(self, a, b, c, body, clean_up):
        try:
            await self.block(body)
        finally:
            with anyio.CancelScope(shield=a < 6):
                await self.block(clean_up)

    async def do_swallow(self, a, b, c, body):
        try:
            await self.block(body)
        except asyncio.CancelledError as cancellation:
            return describe(cancellation)

    async def do_catch(self, a, b, c, body):
        try:
            await self.block(body)
        except Exception as error:
            return describe(error)

    async def starting(self, steps, value, task_status):
        await self.task(steps[:1])
        if value:
            task_status.started(value)
        await self.block(steps[1:])

    async def do_start(self, a, b, c, child):
        """Into any group so far, from under scopes that are not that group's."""
        if not self.groups:
            return await self.block(child)
        group = self.pick(self.groups, a % 2)
        if b < 3:
            return group.start_soon(self.task, child).status.name
        with anyio.move_on_after(b % 3 + 1):
            await group.start(self.starting, child, c)
            await anyio.sleep(a % 4)

    async def do_group(self, a, b, c, body, *children):
        async with self.make(anyio.create_task_group) as group:
            self.scopes.append(group.cancel_scope)
            self.groups.append(group)
            handles = [group.start_soon(self.task, child) for child in children[a < 4 :]]
            if a < 4:
                await group.start(self.starting, children[0], c)
            if b == 0 and handles:
                handles[0].cancel()
            await self.block(body)
        return group.cancel_scope.cancelled_caught, [handle.status.name for handle in handles]

    async def do_native_group(self, a, b, c, body, *children):
        async with asyncio.TaskGroup() as group:
            for child in children:
                group.create_task(self.task(child))
            await self.block(body)


def run(program, make=lambda kind: kind()):
    """On a new loop of ours, with whichever backend the environment chooses."""
    now, busy_turns, log = 0.0, 0, {}

    def jump_when_idle(is_busy):
        """Or when the loop spins, as anyio's own makes it while a task swallows cancellations."""
        nonlocal now, busy_turns
        busy_turns += 1
        if not is_busy or busy_turns > SPINNING:
            assert turn.next_deadline() < math.inf, "no task will ever go on"
            now, busy_turns = max(now, turn.next_deadline()), 0
        return loopgroup.Select.POLL

    selector = selector_opener("portable")
    turn = Turn("virtual", selector, manual_now=lambda: now, select_strategy=jump_when_idle)

    async def main():
        state = Run(make, log)
        try:
            with anyio.CancelScope() as outermost:
                state.scopes.append(outermost)
                await state.task(program)
        except (Exception, asyncio.CancelledError, BaseExceptionGroup) as error:
            log["end"] = describe(error)
        else:
            log["end"] = outermost.cancelled_caught

    loop = AsyncioLoop(turn)
    try:
        loop.run_until_complete(main())
    except asyncio.CancelledError:
        log["left over"] = "Task.cancel"
    finally:
        loop.close()
    return log
