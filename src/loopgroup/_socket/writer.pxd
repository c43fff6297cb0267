cimport cython

from .outbound cimport Outbound
from .tls cimport Tls

cdef object FileRegion

cdef class Writer:
    cdef object _sock  # Set once.
    cdef Tls _given_up  # Set once.
    cdef Py_ssize_t _held_size
    cdef public Outbound outbound  # Set once.
    cdef public Tls tls  # Any thread: whatever it has held is kept.
    cdef public object error  # Loop thread only.
    cdef public bint is_stalled, has_progressed
    cdef public long long sent
    cdef public double sent_at
    cpdef Py_ssize_t buffered(self) except -1
    cpdef bint has_unsent(self) except -1
    @cython.final
    cdef bint can_send(self) except -1
    @cython.final
    cdef bint has_more_to_make(self) except -1
    @cython.final
    cdef bint needs_follow_up(self) except -1
    cpdef bint awaits_acceptance(self) except -1
    cpdef write(self, data)
    cpdef pump(self)
    cpdef bint end(self) except -1
    cdef _note_held(self, Tls tls)
    cpdef next_payload(self)
    cpdef note_sent(self, Py_ssize_t count)
    @cython.locals(_=int)
    cpdef send_now(self, selector)
    cpdef bint discard(self, error, bint may_reset) except -1
