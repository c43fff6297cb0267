cimport cython

from .outbound cimport Outbound

cdef Py_ssize_t _RECORD_SIZE, _SEALED_RECORD_SIZE, _FILE_AHEAD
cdef object _OPEN, _ENDING, _ENDED

@cython.final
cdef class Tls:
    cdef object _incoming, _outgoing  # Set once.
    cdef object _output  # Loop thread only.
    cdef Outbound _outbound  # Set once.
    cdef readonly object session, details  # Set once.
    cdef readonly object failure  # Loop thread only.
    cdef readonly Outbound held  # Loop thread only.
    cdef readonly bint is_established, has_eof, has_written, has_heard
    cdef public bint is_truncated
    cdef public Tls below  # Set once.
    cdef public bytes ahead  # Loop thread only.
    cdef public object on_ready  # Loop thread only.
    cdef public bint awaits_acceptance
    cdef bint _awaits_certificate
    @cython.locals(plaintext=list)
    cpdef bytes decrypt(self, bytes records)
    @cython.locals(fed=Py_ssize_t, pending=Py_ssize_t, size=Py_ssize_t)
    cdef _read_records(self, bytes records, list plaintext)
    @cython.locals(taken=Py_ssize_t)
    cpdef write(self, bytes data)
    @cython.locals(taken=Py_ssize_t, size=Py_ssize_t)
    cdef Py_ssize_t _encrypt(self, data) except -1
    cdef _emit(self)
    cpdef bint is_holding(self) except -1
    @cython.locals(size=Py_ssize_t)
    cpdef Py_ssize_t held_size(self) except -1
    cpdef bint is_at_eof(self) except -1
