cimport cython

from .._turn.callbacks cimport new_handle
from .._turn.deadlines cimport Deadline
from .tree cimport Cancellation, LoopTasks, Node, new_cancellation, running_tasks

cdef object CancelledError, current_task, running_loop
cdef double inf
cdef bint _IS_INTERPRETED

cdef class _Expiry

cdef class Scope(Node):
    cdef cython.pymutex _mutex
    cdef bint _cancel_called, _caught
    cdef object _message, _twin  # Holding _mutex.
    cdef LoopTasks _tasks  # Holding _mutex.
    cdef _Expiry _expiry  # Loop thread only.
    cdef Py_ssize_t _cancelling_at_entry
    cdef _prepare(self, double deadline, bint shield)
    @cython.locals(tasks=LoopTasks, parent=Node)
    cdef enter(self)
    @cython.locals(
        tasks=LoopTasks, parent=Node, own=Cancellation, requests=Py_ssize_t,
        is_outermost_cancelled=bint, _=Py_ssize_t,
    )
    cdef bint exit(self, error) except -1
    @cython.locals(parent=Node)
    cdef _leave(self, LoopTasks tasks)
    cdef bint _catch(self, error) except -1
    cdef _note_cancel(self, reason)
    @cython.locals(tasks=LoopTasks)
    cdef _announce(self)
    cdef _apply(self, LoopTasks tasks)
    @cython.locals(now=double)
    cdef _arm(self, LoopTasks tasks, double when)
    cdef _disarm(self, LoopTasks tasks)
    cdef _enter_twin(self)
    cpdef forward_to(self, twin)
    cdef _copy_to(self, twin)

@cython.locals(scope=Scope)
cpdef Scope new_scope(double deadline=*, bint shield=*)

cdef class _Expiry(Deadline):
    cdef Scope scope  # Loop thread only.
    cpdef run(self)

cpdef bint comes_from_scope(error) except -1
cpdef _announce(Scope scope)
cdef double _checked(double deadline) except? -1
