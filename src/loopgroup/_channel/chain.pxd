cimport cython

from .._socket.connection cimport Connection
from .mailbox cimport Mailbox
from .._socket.receiver cimport Receiver, flag

cdef object _WRITING, _NO_OVERRIDES, claims

cdef class Ends(Receiver):
    cpdef keep(self, message)

cdef class Chain

@cython.final
cdef class Node:
    cdef readonly Chain chain  # Set once.
    cdef readonly object handler, name  # Set once.
    cdef frozenset overrides  # Set once.
    cdef public object context  # Set once.
    cdef public object timers  # Loop thread only.
    cdef readonly flag is_removed
    cdef flag _is_catching, is_replaced, has_credit
    cdef readonly Node next, previous, reader, completer, writer, flusher  # Loop thread only.
    cdef bint takes(self, event) except -1
    @cython.locals(node=Node)
    cpdef Node after(self, event)
    @cython.locals(node=Node)
    cpdef Node before(self, event)
    cpdef call(self, event, tuple args)
    cpdef catch(self, error)
    cpdef pass_read(self, message)
    cpdef read(self, message)
    cpdef pass_read_complete(self)
    cpdef write(self, message)
    cpdef pass_write(self, message)
    cpdef pass_flush(self)
    cpdef pass_close(self)
    @cython.locals(has_credit=bint, is_hello=bint)
    cpdef bint claim_read(self, upcoming) except -1

@cython.final
cdef class Chain:
    cdef readonly Mailbox mailbox  # Set once.
    cdef readonly Connection connection  # Set once.
    cdef readonly Ends ends  # Set once.
    cdef readonly Node head, tail  # Set once.
    cdef tuple deferred  # Loop thread only.
    cdef public object file_writer, raw  # Loop thread only.
    cdef public flag has_sender
    cdef readonly flag is_finished
    cpdef bint is_empty(self) except -1
    cpdef insert(self, Node node, Node after)
    cpdef replace(self, Node old, Node new)
    cpdef unlink(self, Node node)
    cpdef dismiss(self, Node node)
    cpdef finish(self)
    @cython.locals(reader=Node, completer=Node, writer=Node, flusher=Node, node=Node, end=Node)
    cdef _reroute(self)
