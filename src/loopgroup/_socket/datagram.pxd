cimport cython

from .connection cimport Connection
from .reader cimport Reader
from .writer cimport Writer

cdef object monotonic
cdef Py_ssize_t _OVERHEAD

cdef class _DatagramWriter(Writer):
    cdef object _socket, _family, _datagrams  # Set once.
    cpdef write(self, data)
    cpdef bint end(self) except -1
    cpdef next_payload(self)
    @cython.locals(count=Py_ssize_t, size=Py_ssize_t, _=Py_ssize_t)
    cpdef send_now(self, selector)
    cpdef bint discard(self, error, bint may_reset) except -1

cdef class DatagramConnection(Connection):
    cdef readonly int family
    cdef readonly bint is_ip
    cdef list _ahead  # Loop thread only.
    cdef bint _is_readable, _is_gathering
    cpdef int wanted_interest(self) except -1
    cpdef collect(self, event)
    cpdef run(self)
    @cython.locals(reader=Reader, deadline=double)
    cpdef deliver(self)
    cpdef write(self, data)
    cpdef flush(self)
