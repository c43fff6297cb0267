from .chain cimport Node
from .mailbox cimport Mailbox

cdef class HandlerContext:
    cdef Node _node
    cdef Mailbox _mailbox
    cdef readonly object channel, pipeline
