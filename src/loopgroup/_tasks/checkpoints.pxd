cimport cython

from .._bridge.waiter cimport checkpoint_under
from .._turn.deadlines cimport Deadline
from .tree cimport LoopTasks, Node, current_node, running_tasks

cdef object Future
cdef double inf

@cython.locals(tasks=LoopTasks)
cpdef LoopTasks require_tasks()
cpdef checkpoint()

cdef class _NoWait:
    pass

@cython.locals(node=Node)
cpdef checkpoint_if_cancelled()

cdef class ShieldedYield:
    cdef Node node  # Set once.
    cdef bint has_yielded
    cdef undo(self)
    @cython.locals(node=Node)
    cdef _lower_shield(self)

@cython.locals(shielded=ShieldedYield)
cpdef cancel_shielded_checkpoint()

cdef class _Alarm(Deadline):
    cdef object future  # Set once.
    cpdef run(self)

@cython.locals(alarm=_Alarm)
cdef _Alarm _set_alarm(LoopTasks tasks, double delay)

@cython.locals(node=Node, deadline=double)
cpdef double current_effective_deadline() except? -1
