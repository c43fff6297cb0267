cimport cython

from .._bridge.parking_lot cimport ParkingLot

cdef object LazyFuture, weakref
cdef bint _IS_INTERPRETED

@cython.final
cdef class Watchers:
    cdef readonly ParkingLot tasks  # Set once.
    cdef object _future, _settle  # Holding _lock.
    cdef set _listeners  # Holding _lock.
    cdef bint is_closed
    cdef cython.pymutex _lock
    cdef future(self, refuse_deadlock)
    cdef close(self, channel, unsigned long loop_thread_id)
