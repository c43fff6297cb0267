cimport cython

from .._channel.core cimport Core
from .._socket cimport sockets
from .._socket.connection cimport Connection
from .._socket.receiver cimport Receiver, flag
from .._turn.jobs cimport JobQueue
from .._turn.turn cimport Turn
from .registry cimport Registry

cdef object _OPEN, _PEERS_ERRORS, Channel, Job, core_of, logger, outcome
cdef Py_ssize_t _BACKLOG_LIMIT

@cython.final
cdef class Site:
    cdef readonly Turn turn  # Set once.
    cdef Registry registry  # Set once.
    cdef object thread, options, library, context, fail  # Set once.
    cdef bint has_preamble
    cdef bint is_here(self) except -1
    @cython.locals(jobs=JobQueue)
    cpdef bint is_ready(self) except -1
    cpdef open(self, sock, addresses)

cdef class Client(Receiver):
    cdef Site _site  # Set once.
    cdef Connection _connection  # Set once.
    cdef object _channel, _handler  # Loop thread only.
    cdef int _parts
    cdef flag _has_peer_failed, _have_we_failed
    @cython.locals(site=Site, connection=Connection)
    cdef open(self)
    @cython.locals(site=Site, core=Core)
    cpdef _serve(self, failure)
    @cython.locals(core=Core)
    cpdef _handler_ended(self, job)
    cpdef on_closed(self, error)
    cpdef _transport_closed(self)
    cpdef _part_ended(self)
