from .chain cimport Node
from .mailbox cimport Mailbox

cdef class HandlerContext:
    cdef Node _node  # Set once.
    cdef Mailbox _mailbox  # Set once.
    cdef readonly object channel, pipeline  # Set once.
