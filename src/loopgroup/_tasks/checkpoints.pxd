cimport cython

from .._bridge.waiter cimport checkpoint_under
from .._turn.deadlines cimport Deadline
from .tree cimport LoopTasks, Node, current_node, running_tasks

cdef object Future
cdef double inf

@cython.locals(tasks=LoopTasks)
cpdef LoopTasks require_tasks()
cpdef checkpoint()
cpdef raise_shield(Node node)
cpdef lower_shield(Node node)

cdef class _Alarm(Deadline):
    cdef object future
    cpdef run(self)

@cython.locals(alarm=_Alarm)
cdef _Alarm _set_alarm(LoopTasks tasks, double delay)

@cython.locals(node=Node, deadline=double)
cpdef double current_effective_deadline() except? -1
