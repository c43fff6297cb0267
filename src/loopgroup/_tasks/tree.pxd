cimport cython

from .._compat.asyncio_tasks cimport awaited_future, has_cancellation_queued
from .._turn.callbacks cimport Callbacks, Runnable
from .._turn.deadlines cimport Deadlines

cdef object current_task, running_loop
cdef double inf
cdef long long _PASSES_WITHOUT_BACKOFF

cdef class Node
cdef class Cancellation

@cython.final
cdef class LoopTasks:
    cdef readonly object loop, context
    cdef readonly Callbacks callbacks
    cdef Deadlines deadlines
    cdef dict innermost
    cdef readonly set tickets

cpdef LoopTasks running_tasks()
cpdef Node current_node(LoopTasks tasks)
cpdef Node node_of(LoopTasks tasks, task)

cdef class Node:
    cdef object task
    cdef Node parent, inner
    cdef dict branches
    cdef Cancellation own, cancellation
    cdef size_t parent_id
    cdef bint is_cancelled, is_shield, is_yielding
    cdef double expires
    cdef Py_ssize_t requests
    cdef reset(self)
    cdef Cancellation inherited(self)
    @cython.locals(cancellation=Cancellation, chains=list, node=Node)
    cdef update(self)
    cdef move_under(self, Node parent)
    @cython.locals(outermost=Node)
    cdef plant(self, LoopTasks tasks, task, Node parent)
    cdef uproot(self, LoopTasks tasks)
    @cython.locals(branch=Node)
    cdef hand_branches_up(self)
    cdef _leave_parent(self)

cdef class Cancellation(Runnable):
    cdef LoopTasks _tasks
    cdef dict _due, _backoffs
    cdef bint _is_queued
    cdef long long _passes
    cdef object message, host
    cdef Py_ssize_t requests
    cdef add_task(self, task)
    cdef deliver_soon(self)
    cpdef look_at(self, task)
    @cython.locals(tasks=LoopTasks, due=dict, node=Node, applies=bint)
    cpdef run(self)
    cdef _visit(self, task)
    cdef _cancel(self, task)
    cdef _backoff_of(self, task)

@cython.locals(cancellation=Cancellation)
cpdef Cancellation new_cancellation(LoopTasks tasks, host, message)
