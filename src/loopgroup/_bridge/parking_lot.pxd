cimport cython

from .waiter cimport Host, ThreadWaiter, Waiter, new_waiter, wake_all

cdef int _GONE, _IN_LINE, _CHOSEN
cdef bint _IS_INTERPRETED

@cython.final
cdef class ParkingLot:
    cdef cython.pymutex _lock
    cdef Waiter _first, _last  # Holding _lock.
    cdef Py_ssize_t _count
    cpdef bint is_empty(self) noexcept
    cpdef Waiter enter(self, Host host=*)
    @cython.locals(place=int)
    cpdef leave(self, Waiter waiter)
    @cython.locals(woken=Py_ssize_t, waiter=Waiter)
    cpdef Py_ssize_t unpark(self, Py_ssize_t count=*, unsigned long loop_thread_id=*) except -1
    @cython.locals(count=Py_ssize_t, waiter=Waiter)
    cpdef Py_ssize_t unpark_all(self, unsigned long loop_thread_id=*) except -1
    cpdef Waiter pop(self)
    @cython.locals(waiter=Waiter, waiters=list)
    cpdef list pop_all(self)
    @cython.locals(waiter=Waiter)
    cdef Waiter _take_first(self, int place)
    cpdef append(self, Waiter waiter)
    cdef _unlink(self, Waiter waiter)
