cimport cython

from .checkpoints cimport require_tasks
from .tree cimport LoopTasks, Node, current_node, new_cancellation

@cython.final
cdef class Caller:
    cdef LoopTasks _tasks
    cdef Node _node
    cdef readonly object loop
    cpdef raise_if_cancelled(self)

@cython.final
cdef class _Adoption(Node):
    cdef LoopTasks _tasks
    cdef Node _scope
