cimport cython

from .._bridge.waiter cimport Waiter
from .tree cimport LoopTasks, running_tasks

cdef object get_ident

cdef class Ticket(Waiter):
    cdef LoopTasks tasks  # Set once.
    cdef begin(self)
    cdef end(self)
    cpdef wake_from(self, unsigned long loop_thread_id)
    cpdef give_up(self)

@cython.locals(tasks=LoopTasks)
cpdef unsigned long waking_thread() except? 0
