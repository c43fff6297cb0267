cimport cython

from .receiver cimport flag

cdef int _fork_count

@cython.no_gc
@cython.final
cdef class Ownership:
    cdef object _has_copy  # Loop thread only.
    cdef int _forks
    cdef public flag is_borrowed
    cdef flag _is_shared
    cpdef bint is_sole(self) except -1
