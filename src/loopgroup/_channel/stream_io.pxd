cimport cython

from .._bridge.waiter cimport Waiter, checkpoint, is_trio_task
from .core cimport Core
from .mailbox cimport Mailbox

cdef object NOTHING

@cython.final
cdef class StreamIO:
    cdef Core _core
    cdef Mailbox _mailbox
    cdef bint _is_exclusive
    cdef public bint is_receiving, is_sending, told_of_loss
    cpdef begin_sending(self)
