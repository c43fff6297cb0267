cimport cython

from .callbacks cimport Runnable, TimerHeap

cdef double inf

cdef class Deadline(Runnable):
    cdef double when
    cdef long long rank, timer_rank
    cdef Py_ssize_t place

@cython.final
cdef class Deadlines:
    cdef TimerHeap _timers  # Set once.
    cdef list _heap  # Loop thread only.
    cdef long long _next_rank
    cdef bint is_empty(self) except -1
    cdef double earliest(self) except? -1
    cdef add(self, Deadline deadline, double when)
    @cython.locals(place=Py_ssize_t, last=Deadline)
    cdef discard(self, Deadline deadline)
    @cython.locals(first=Deadline)
    cdef pop_due(self, double now, list due)
    cdef clear(self)
    @cython.locals(size=Py_ssize_t, child=Py_ssize_t)
    cdef _settle(self, Deadline deadline, Py_ssize_t place)
    cdef Deadline _at(self, Py_ssize_t place)
    cdef _put(self, Deadline deadline, Py_ssize_t place)

cdef bint _precedes(Deadline one, Deadline other) noexcept
