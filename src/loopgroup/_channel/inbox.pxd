cimport cython

from .._bridge.parking_lot cimport ParkingLot

cdef Py_ssize_t _LIMIT, _OVERHEAD

@cython.final
cdef class Decoded:
    cdef readonly object message
    cdef readonly Py_ssize_t size

cdef Py_ssize_t _weight_of(entry) except -1

@cython.final
cdef class Inbox:
    cdef list _entries
    cdef Py_ssize_t _first, _weight
    cdef readonly ParkingLot receivers
    cdef public bint is_full
    cpdef bint is_empty(self) except -1
    cpdef put(self, entry)
    cpdef take(self, Py_ssize_t max_bytes)
