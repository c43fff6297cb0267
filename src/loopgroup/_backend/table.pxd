cimport cython

from .._tasks.tree cimport running_tasks

cdef object current_task, running_library, running_loop, stock_lookup

@cython.locals(is_in_task=bint)
cpdef find_backend(asynclib_name=*)

@cython.final
cdef class BackendTable(dict):
    pass

@cython.final
cdef class OnOurLoops:
    cdef object _ours, _stock  # Set once.
