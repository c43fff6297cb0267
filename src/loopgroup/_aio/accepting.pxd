cimport cython

from .._socket.connection cimport Connection

@cython.final
cdef class ServerSocket:
    cdef object _loop, _factory, _sock, _tls, _server, _meet_error, _backlog  # Set once.
    cdef object _timeouts, _context  # Set once.
    cdef list _ready  # Set once.
    cdef list _unguarded  # Loop thread only.
    @cython.locals(queued=Py_ssize_t)
    cpdef _serve(self, sock, addresses, on_closed=*)
