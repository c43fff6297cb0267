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
    cdef readonly object loop, context  # Set once.
    cdef readonly Callbacks callbacks  # Set once.
    cdef Deadlines deadlines  # Set once.
    cdef dict innermost  # Set once.

cpdef LoopTasks running_tasks()
cpdef Node current_node(LoopTasks tasks)
cpdef Node node_of(LoopTasks tasks, task)

cdef class Node:
    cdef object task  # Loop thread only.
    cdef Node parent, inner  # Loop thread only.
    cdef dict branches  # Loop thread only.
    cdef Cancellation own, cancellation  # Loop thread only.
    cdef unsigned long parent_id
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
    cdef LoopTasks _tasks  # Set once.
    cdef dict _due, _backoffs  # Loop thread only.
    cdef bint _is_queued
    cdef long long _passes
    cdef object message, host  # Loop thread only.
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
