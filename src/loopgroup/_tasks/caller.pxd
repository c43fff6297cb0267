cimport cython

from .checkpoints cimport require_tasks
from .tree cimport LoopTasks, Node, new_cancellation, node_of

cdef object current_task

@cython.final
cdef class Caller:
    cdef LoopTasks _tasks  # Set once.
    cdef Node _node  # Set once.
    cdef readonly object loop, task  # Set once.
    cpdef raise_if_cancelled(self)

@cython.final
cdef class _Adoption(Node):
    cdef LoopTasks _tasks  # Set once.
    cdef Node _scope  # Set once.
