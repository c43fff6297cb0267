cimport cython

from .receiver cimport flag
from .tls cimport Tls

cdef Py_ssize_t _READ_AHEAD, _TLS_READ_AHEAD
cdef int _NO_REQUEST, _ASKED, _SERVING

@cython.final
cdef class Reader:
    cdef public object records, unread, error  # Loop thread only.
    cdef public flag is_held_above, has_unused, is_readable
    cdef readonly int pauses
    cdef int _request
    cpdef add(self, data, bint is_encrypted)
    cpdef decrypt(self, Tls tls)
    cpdef take(self)
    @cython.locals(held=Py_ssize_t)
    cpdef bint has_room(self, bint is_registered, Tls tls) except -1
    cpdef bint is_wanted(self) except -1
    cpdef set_paused(self, int reason, bint is_paused)
    cpdef bint claim(self) except -1
    cpdef settle(self)
