"""Our `anyio.abc.AsyncBackend`. What it does not list is inherited from anyio's asyncio backend.

choice.py imports this once it knows that the installed anyio suits it.
"""

from __future__ import annotations

from typing import Any

from .._compat.anyio import AsyncIOBackend, replace_lookup, replace_table
from .._tasks import checkpoints, info, locks
from .._tasks.scope import new_scope
from .._tasks.task_group import TaskGroup
from .._tasks.tree import LoopTasks
from . import adapters, from_thread, threads, twins
from .sockets import datagrams, listeners, opening, unix
from .table import BackendTable, find_backend

_Inherited: Any = AsyncIOBackend  # Its methods are class methods, and ours need no class.


class LoopGroupBackend(_Inherited):  # type: ignore[misc]
    # ---- Cancel scopes, task groups and time ----

    create_cancel_scope = staticmethod(new_scope)
    create_task_group = staticmethod(TaskGroup)
    checkpoint = staticmethod(checkpoints.checkpoint)
    checkpoint_if_cancelled = staticmethod(checkpoints.checkpoint_if_cancelled)
    cancel_shielded_checkpoint = staticmethod(checkpoints.cancel_shielded_checkpoint)
    sleep = staticmethod(checkpoints.sleep)
    current_time = staticmethod(checkpoints.current_time)
    current_effective_deadline = staticmethod(checkpoints.current_effective_deadline)
    get_current_task = staticmethod(info.get_current_task)
    get_running_tasks = staticmethod(info.get_running_tasks)

    # ---- Locks ----

    create_event = staticmethod(locks.new_event)
    create_lock = staticmethod(locks.Lock)
    create_semaphore = staticmethod(locks.Semaphore)
    create_capacity_limiter = staticmethod(locks.CapacityLimiter)

    # ---- Worker threads ----

    run_sync_in_worker_thread = staticmethod(threads.run_sync_in_worker_thread)
    current_default_thread_limiter = staticmethod(threads.current_default_thread_limiter)
    run_async_from_thread = staticmethod(from_thread.run_async_from_thread)
    check_cancelled = staticmethod(from_thread.check_cancelled)

    # ---- Sockets ----
    # wait_readable, wait_writable and notify_closing are inherited: they are one add_reader each.

    connect_tcp = staticmethod(opening.connect_tcp)
    connect_unix = staticmethod(opening.connect_unix)
    create_tcp_listener = staticmethod(listeners.TCPSocketListener)
    create_unix_listener = staticmethod(listeners.UNIXSocketListener)
    create_udp_socket = staticmethod(opening.create_udp_socket)
    create_unix_datagram_socket = staticmethod(opening.create_unix_datagram_socket)
    wrap_stream_socket = staticmethod(opening.wrap_stream_socket)
    wrap_listener_socket = staticmethod(opening.wrap_listener_socket)
    wrap_unix_stream_socket = opening.wrapping_in(unix.UNIXSocketStream)
    wrap_udp_socket = opening.wrapping_in(datagrams.UDPSocket)
    wrap_connected_udp_socket = opening.wrapping_in(datagrams.ConnectedUDPSocket)
    wrap_unix_datagram_socket = opening.wrapping_in(datagrams.UNIXDatagramSocket)
    wrap_connected_unix_datagram_socket = opening.wrapping_in(datagrams.ConnectedUNIXDatagramSocket)


def attach(loop: Any) -> None:
    """Have anyio use this backend whenever `loop` is running."""
    loop.loopgroup_backend = LoopGroupBackend
    loop.loopgroup_tasks = LoopTasks(loop, loop.turn)
    loop.loopgroup_threads = threads.LoopThreads(loop, LoopGroupBackend)


adapters.install()
twins.install()
replace_table(BackendTable())
replace_lookup(find_backend)
