cimport cython

cdef double inf

@cython.final
cdef class Waker:
    cdef readonly object lock  # Set once.
    cdef object _wake  # Holding lock.
    cdef cython.pymutex _mutex
    cdef double sleeps_until
    cdef bint is_disowned
    cdef readonly long long wakeups
    cdef begin_sleep(self, double until)
    @cython.locals(was_woken=bint)
    cdef bint end_sleep(self) except -1
    cpdef wake_by(self, double deadline)
    cdef _interrupt_selector(self)
