cimport cython

from .._bridge.waiter cimport Host, Waiter, checkpoint, checkpoint_under, is_trio_task
from .core cimport Core
from .mailbox cimport Mailbox

cdef object NOTHING, trio

@cython.final
cdef class StreamIO:
    cdef Core _core  # Set once.
    cdef Mailbox _mailbox  # Set once.
    cdef bint _is_exclusive
    cdef public bint is_receiving, is_sending, told_of_loss
    @cython.locals(host=Host)
    cdef bint _is_trio_task(self) except -1
    cpdef begin_sending(self)
