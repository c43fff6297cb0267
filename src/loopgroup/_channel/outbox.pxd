cimport cython
from cpython.time cimport monotonic

from .._bridge.parking_lot cimport ParkingLot
from .._pipeline.context cimport Chain
from .._socket.connection cimport Connection
from .._socket.outbound cimport snapshot
from .._socket.receiver cimport flag
from .fifo cimport Fifo
from .weights cimport size_of

cdef int CLOSE, FLUSH, FOLLOWS, IS_MESSAGE, KEEPS_JOBS_PLACE, STANDS_ALONE, STOPS_INPUT
cdef int WAITS_FOR_FILE, BY_CLOSE, _IDLE
cdef Py_ssize_t _LEAST_WEIGHT
cdef bint _IS_INTERPRETED

@cython.final
cdef class Request:
    cdef readonly object fn, argument  # Set once.
    cdef int kind
    cdef Py_ssize_t size, weight
    cdef double asked_at

@cython.final
cdef class Outbox:
    cdef Connection _connection  # Set once.
    cdef readonly ParkingLot senders  # Set once.
    cdef Fifo _queue  # Set once.
    cdef public object file  # Loop thread only.
    cdef object _held  # Loop thread only.
    cdef readonly Py_ssize_t size, weight
    cdef Py_ssize_t _floor
    cdef double _own_until
    cdef int _running
    cdef cython.pymutex _lock
    cdef readonly flag is_congested

    cdef add(self, Request request)
    cdef Request last(self)
    @cython.locals(dropped=list)
    cdef abandon(self)
    @cython.locals(floor=Py_ssize_t)
    cdef Py_ssize_t pending_bytes(self, bint is_owner) except -1
    cdef Py_ssize_t backlog(self) except -1
    cdef Py_ssize_t held_weight(self) except -1
    cdef Py_ssize_t _backlog(self) except -1
    cdef _count_in(self, Request request)
    cdef _count_out(self, Request request)
    cpdef bint is_empty(self) except -1
    cdef note_own(self, int kind)
    @cython.locals(now=double, until=double, is_ahead=bint)
    cdef bint catch_up(self, Chain chain, int kind) except -1
    @cython.locals(first=Request)
    cdef bint _has_any_by(self, double until) except -1
    @cython.locals(request=Request, must_wait=bint)
    cdef run_until(self, Chain chain, double until, bint is_nested)
    @cython.locals(outer=int)
    cdef _run(self, Chain chain, Request request)
    cpdef arrive(self, Chain chain)
    @cython.locals(has_room=bint)
    cdef _follow_backlog(self, Chain chain)
    cdef bint blocks(self, int kind) except -1
    cdef hold(self, Chain chain, Request request)
    cdef _hold(self, Request request)
    @cython.locals(request=Request)
    cpdef end_file(self, Chain chain)
