cimport cython

cdef double inf

@cython.final
cdef class Waker:
    cdef readonly object lock, unlock
    cdef public object wake
    cdef public double sleeps_until
    cdef readonly long long wakeups
    cpdef wake_by(self, double deadline)
