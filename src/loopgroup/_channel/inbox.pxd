cimport cython

from .._bridge.waiter cimport Waiter

cpdef Py_ssize_t weight_of(message) except -1

cdef class Inbox:
    cdef object _lock, _messages
    cdef list _waiters
    cdef Py_ssize_t _weight
    cdef readonly bint is_full, has_ended, was_full
    @cython.locals(waiters=list, waiter=Waiter)
    cpdef bint put(self, message, loop_thread_id) except -1
    cpdef Waiter waiter(self)
    cpdef take(self, max_bytes)
