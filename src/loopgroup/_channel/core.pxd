cimport cython

from .chain cimport Chain, Ends
from .._socket.connection cimport Connection
from .inbox cimport Decoded
from .mailbox cimport Mailbox
from .._socket.receiver cimport flag
from .weights cimport size_of

cdef object _WRITING, claims, closing, logger, PeerError

cdef class Core(Ends):
    cdef readonly Connection connection  # Set once.
    cdef readonly Mailbox mailbox  # Set once.
    cdef readonly Chain chain  # Set once.
    cdef public object channel  # Set once.
    cdef public object service, half_closure  # Loop thread only.
    cdef readonly object refusals  # Set once.
    cdef public double close_timeout
    cdef object _hold_timer  # Loop thread only.
    cdef double _close_within
    cdef long long _unkept, _drain
    cdef int _fd
    cdef flag _was_writable, _has_failed
    cpdef on_data(self, data)
    @cython.locals(unkept=cython.longlong)
    cpdef keep(self, message)
    cpdef write(self, message)
    cpdef flush(self)
    cpdef write_and_flush(self, message)
    @cython.locals(call=tuple)
    cpdef write_broadcasts(self, list calls)
    cpdef close(self, timeout)
    cpdef close_socket(self)
    cdef double _stall_limit(self) except? -1
    cpdef report(self, error)
    cpdef send(self, message)
    @cython.locals(had_sender=bint)
    cpdef _send_now(self, message)
