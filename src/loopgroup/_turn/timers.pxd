cimport cython

from .callbacks cimport TimerHeap
from .waker cimport Waker

@cython.final
cdef class Timers:
    cdef Waker _waker  # Set once.
    cdef object _now  # Set once.
    cdef TimerHeap _heap  # Set once.
    cpdef Py_ssize_t count(self) except -1
    cdef long long count_ever_armed(self) except -1
    cpdef double next_deadline(self) except? -1
    cdef _arm(self, job)
