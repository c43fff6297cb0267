cimport cython

from .._bridge.parking_lot cimport ParkingLot
from .._turn.callbacks cimport drop_front

cdef Py_ssize_t _LIMIT, _OVERHEAD

@cython.final
cdef class Decoded:
    cdef readonly object message  # Set once.
    cdef readonly Py_ssize_t size

cdef Py_ssize_t _weight_of(entry) except -1

@cython.final
cdef class Inbox:
    cdef list _entries  # Set once.
    cdef Py_ssize_t _first
    cdef readonly Py_ssize_t weight
    cdef readonly ParkingLot receivers  # Set once.
    cdef public bint is_full
    cpdef bint is_empty(self) except -1
    cpdef put(self, entry)
    cpdef peek(self)
    cpdef bint first_fits(self, Py_ssize_t max_bytes) except -1
    cpdef pop(self, rest)
    cpdef empty_into(self, list entries, bint keeps_decoded)

cdef _message_of(entry)
