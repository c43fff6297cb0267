cimport cython

from .._bridge.parking_lot cimport ParkingLot
from .._socket.receiver cimport flag
from .fifo cimport Fifo

cdef Py_ssize_t _LIMIT, _OVERHEAD
cdef bint _IS_INTERPRETED

@cython.final
cdef class Decoded:
    cdef readonly object message  # Set once.
    cdef readonly Py_ssize_t size

@cython.final
cdef class Inbox:
    cdef Fifo _entries  # Set once.
    cdef readonly ParkingLot receivers  # Set once.
    cdef readonly Py_ssize_t made, received, weight
    cdef cython.pymutex _lock
    cdef readonly flag is_full
    cpdef bint put(self, entry) except -1
    cpdef take(self, Py_ssize_t max_bytes)
    @cython.locals(raw=list, decoded=list)
    cpdef tuple take_raw(self, bint keeps_decoded)
    cdef _replace_first(self, rest)
    @cython.locals(was_full=bint)
    cdef bint claim_resumption(self) except -1

cdef Py_ssize_t _weight_of(entry) except -1
cdef _message_of(entry)
