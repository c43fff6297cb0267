cimport cython

cdef object _INTERRUPTED, running_library, get_ident

@cython.final
cdef class GuestRun:
    cdef object _passes, _runner, _io  # Set once.
    cdef readonly object fd  # Set once.
    cdef readonly object ending  # The run's thread only.
    cpdef bint has_runnable_task(self) except -1
    @cython.locals(timeout=double)
    cpdef double tick(self, bint has_io, bint timed_out) except? -1
