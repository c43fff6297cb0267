cimport cython

from .._turn.callbacks cimport Callbacks
from .._turn.turn cimport Turn

cdef object monotonic

@cython.final
cdef class DatagramBatches:
    cdef Turn _turn  # Set once.
    cdef Callbacks _callbacks  # Set once.
    cdef object _sock, _family, _transport, _send_alone  # Set once.
    cdef list _unread, _gathered  # Loop thread only.
    cdef bint _may_gather, _is_gathering, _is_queued
    cdef public bint is_paused
    cpdef bint is_reading(self) except -1
    cpdef resume(self)
    @cython.locals(deadline=double, unread=list, callbacks=Callbacks)
    cpdef _deliver(self)
    cpdef send_gathered(self)
