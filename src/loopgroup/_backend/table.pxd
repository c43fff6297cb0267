cimport cython

from .._tasks.tree cimport running_tasks

cdef object running_loop

@cython.final
cdef class BackendTable(dict):
    pass

@cython.final
cdef class OnOurLoops:
    cdef object _ours, _stock  # Set once.
