cimport cython

from .._bridge.waiter cimport Waiter

cdef Py_ssize_t INBOX_LIMIT, LEAST_WEIGHT

cpdef Py_ssize_t weight_of(message) except -1

cdef class Inbox:
    cdef cython.pymutex _lock
    cdef list _messages, _waiters
    cdef Py_ssize_t _taken, _weight
    cdef readonly bint is_full, has_ended, was_full
    @cython.locals(waiters=list, waiter=Waiter)
    cpdef bint put(self, message, unsigned long loop_thread_id) except -1
    cpdef Waiter waiter(self)
    cpdef take(self, max_bytes)
