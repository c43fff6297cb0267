cimport cython

from .._bridge.parking_lot cimport ParkingLot
from .._bridge.waiter cimport Waiter
from .._interrupts cimport get_ident, on_main_thread

@cython.final
cdef class End:
    cdef readonly bint is_closed, sends
    cdef Py_ssize_t waiting

@cython.final
cdef class Request(Waiter):
    cdef End end  # Set once.
    cdef bint is_served
    cdef readonly object item  # Holding its buffer's lock.

@cython.final
cdef class Buffer:
    cdef object _items, _lock, _max_size  # Set once.
    cdef Py_ssize_t _open_receivers, _open_senders, _reserved, _changes, _room
    cdef ParkingLot _receivers, _senders  # Set once.
    cpdef End open_end(self, bint sends, End original)
    @cython.locals(line=ParkingLot, request=Request)
    cpdef close_end(self, End end, unsigned long task_thread)
    @cython.locals(receiver=Request, changes=Py_ssize_t)
    cpdef Request put(self, End end, item, unsigned long task_thread)
    @cython.locals(sender=Request, changes=Py_ssize_t)
    cpdef get(self, End end, unsigned long task_thread)
    cpdef bint leave(self, Request request) except -1
    cdef bint _leave(self, Request request) except -1
    @cython.locals(successor=Request)
    cdef _pass_on(self, Request request)
    cdef ParkingLot _line_of(self, End end)
    @cython.locals(request=Request)
    cdef Request _enter(self, End end, item, unsigned long task_thread, Py_ssize_t changes)
    cdef _end_if_spent(self, unsigned long task_thread)

@cython.locals(request=Request)
cdef Request _serve_first(ParkingLot line)
