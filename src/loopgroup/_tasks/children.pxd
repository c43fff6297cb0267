cimport cython

from .scope cimport Scope, new_scope
from .tree cimport LoopTasks, Node, current_node

cdef object CancelledError, Future, current_task, _add_awaiter, _discard_awaiter
cdef object end_unstarted, handle_coroutine, new_task_handle

@cython.final
cdef class Children:
    cdef readonly LoopTasks tasks  # Set once.
    cdef Scope _scope  # Set once.
    cdef Py_ssize_t _count
    cdef object _all_ended  # Loop thread only.
    cdef public list errors  # Loop thread only.
    cpdef bint is_open(self) except -1
    @cython.locals(child=Child)
    cpdef spawn(self, coroutine, name)
    cdef _note_end(self)
    cdef _note_failure(self, error)

@cython.final
cdef class Child(Node):
    cdef Children _children  # Set once.
    cdef object _started, handle  # Loop thread only.
    cdef prepare(self, Children children, started)
    @cython.locals(children=Children, tasks=LoopTasks)
    cdef launch(self, Node parent, parent_task)
    @cython.locals(tasks=LoopTasks, parent=Node)
    cpdef launch_for_caller(self, coroutine, name)
    @cython.locals(scope=Scope)
    cpdef note_started(self, value)

@cython.locals(child=Child)
cpdef Child new_starting_child(Children children, started)
cdef _create_task(loop, handle)
cdef _error_of(task)
