cimport cython

from .._compat.asyncio_tasks cimport awaited_future, has_cancellation_queued
from .checkpoints cimport require_tasks
from .tree cimport LoopTasks, Node, node_of

cdef object current_task

@cython.locals(node=Node)
cdef bint _has_pending_cancellation(task) except -1
cdef LoopTasks _tasks_of(task)
@cython.locals(node=Node)
cdef _info_of(task, LoopTasks tasks)
@cython.locals(tasks=LoopTasks)
cpdef describe(task)
