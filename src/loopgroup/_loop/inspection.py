"""Finding out what a loop's tasks are doing."""

from __future__ import annotations

import asyncio
import concurrent.futures
import gc
import reprlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from traceback import FrameSummary
from types import FrameType
from typing import Any

import anyio

from .. import _trio as trio
from .._channel.channel import Channel
from .._channel.streams import ByteStream, MessageStream
from .._clock import monotonic
from .._compat.asyncio import awaited_by, running_loop
from .._interrupts import protected
from .._tasks.locks import holders_awaited_in
from .._turn.job import Job, Stage, name_of_task
from .dump import LoopRecord, TaskDump, TaskRecord
from .thread import LoopThread

_PATIENCE = 0.5  # A loop that has not begun to answer by then counts as blocked.
_OUR_FRAMES = ("loopgroup._turn.job", "loopgroup._loop.")
_OPAQUE = ("coroutine_wrapper", "async_generator_asend", "async_generator_athrow")


@protected
def dump_tasks(loops: Sequence[LoopThread]) -> TaskDump:
    deadline = monotonic() + _PATIENCE
    questions = [(loop, _ask(loop)) for loop in loops]
    return TaskDump(tuple(_answer(loop, reply, deadline) for loop, reply in questions))


def running_jobs(loop: LoopThread) -> list[TaskRecord]:
    """From any thread, so without their stacks."""
    jobs = [job for job in loop.jobs.unfinished_jobs() if job.stage == Stage.RUNNING]
    return [_record(loop, job.task, job) for job in sorted(jobs, key=lambda job: job.created_at)]


def _ask(loop: LoopThread) -> concurrent.futures.Future[list[TaskRecord]]:
    reply: concurrent.futures.Future[list[TaskRecord]] = concurrent.futures.Future()

    def answer() -> None:
        if reply.set_running_or_notify_cancel():
            try:
                reply.set_result(list(_own_tasks(loop)))
            except Exception as error:
                reply.set_exception(error)

    loop.jobs.refuse_if_forked()
    if loop.jobs.thread_id == threading.get_ident():
        answer()
    elif loop.thread is None or not loop.post(answer):
        reply.set_result([])
    return reply


def _answer(
    loop: LoopThread, reply: concurrent.futures.Future[list[TaskRecord]], deadline: float
) -> LoopRecord:
    concurrent.futures.wait([reply], max(deadline - monotonic(), 0))
    is_blocked = reply.cancel()
    return LoopRecord(
        name=loop.name,
        tasks=tuple(running_jobs(loop) if is_blocked else reply.result()),
        queued_jobs=loop.jobs.pending,
        blocked_at=loop.stack() if is_blocked else None,
    )


def _own_tasks(loop: LoopThread) -> Iterator[TaskRecord]:
    jobs = {job.task: job for job in loop.jobs.unfinished_jobs() if job.task is not None}
    for task, coroutine, parent in [*_asyncio_tasks(loop), *_trio_tasks(loop)]:
        frames = list(_await_frames(coroutine))
        module = frames[0].f_globals.get("__name__", "") if frames else ""
        module = module or getattr(coroutine, "__module__", "")  # A compiled one's frame is blank.
        if task in jobs or not module.startswith((*_OUR_FRAMES, "trio._core")):
            while frames and frames[0].f_globals.get("__name__", "").startswith(_OUR_FRAMES):
                del frames[0]
            yield _record(loop, task, jobs.get(task), frames, parent)


def _asyncio_tasks(loop: LoopThread) -> Iterator[tuple[object, object, object]]:
    tasks = {id(task): task for task in asyncio.all_tasks(loop.aio)}
    parents = {}
    if loop.options.library == "asyncio" and running_loop() is loop.aio:
        parents = {info.id: tasks.get(info.parent_id or 0) for info in anyio.get_running_tasks()}
    for key, task in tasks.items():
        yield task, task.get_coro(), parents.get(key) or next(iter(awaited_by(task)), None)


def _trio_tasks(loop: LoopThread) -> Iterator[tuple[object, object, object]]:
    has_guest = loop.options.library == "trio" and trio.lowlevel.in_trio_run()
    root = trio.lowlevel.current_root_task() if has_guest else None
    pending = [] if root is None else [root]
    while pending:
        parent = pending.pop()
        for nursery in parent.child_nurseries:
            for task in nursery.child_tasks:
                pending.append(task)
                yield task, task.coro, None if parent is root else parent


def _await_frames(awaited: Any) -> Iterator[FrameType]:
    while awaited is not None:
        if type(awaited).__name__ in _OPAQUE:
            awaited = next(iter(gc.get_referents(awaited)), None)
            continue
        for kind, link in (("cr", "cr_await"), ("gi", "gi_yieldfrom"), ("ag", "ag_await")):
            if (frame := getattr(awaited, f"{kind}_frame", None)) is not None:
                yield frame
                awaited = getattr(awaited, link)
                break
        else:
            return


def _record(
    loop: LoopThread,
    task: object,
    job: Job | None,
    frames: Sequence[FrameType] = (),
    parent: object = None,
) -> TaskRecord:
    parent_name = None if parent is None else name_of_task(parent)
    if job is not None:
        parent, parent_name = job.parent()
    values = (value for frame in frames for value in frame.f_locals.values())
    return TaskRecord(
        id=id(task or job),
        name=job.name() if job else name_of_task(task),
        loop=loop.name,
        age=monotonic() - job.created_at if job else None,
        stack=tuple(
            FrameSummary(f.f_code.co_filename, f.f_lineno, f.f_code.co_qualname, lookup_line=False)
            for f in frames
        ),
        connection=_connection_among(job.args if job else ()) or _connection_among(values),
        parent=parent_name,
        parent_id=None if parent is None else id(parent),
        held_by=tuple(map(_name_of_holder, holders_awaited_in(frames, task))),
    )


def _name_of_holder(holder: Any) -> str:
    if asyncio.isfuture(holder):
        turn = getattr(holder.get_loop(), "turn", None)
        where = "" if turn is None or turn.handle is None else f" on {turn.name}"
        return name_of_task(holder) + where + (" (which has ended)" if holder.done() else "")
    return name_of_task(holder) if hasattr(holder, "parent_nursery") else reprlib.repr(holder)


def _connection_among(values: Iterable[Any]) -> str | None:
    for value in values:
        # Not isinstance(), which is slow for these and would run the code of a lazy proxy.
        if (kind := type(value)) is Channel:
            return repr(value)
        if ByteStream in kind.__mro__ or MessageStream in kind.__mro__:
            return repr(value.channel)
    return None
