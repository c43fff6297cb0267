cimport cython

from ..._socket.connection cimport Connection
from ..._socket.receiver cimport Receiver, flag
from ..._tasks.checkpoints cimport cancel_shielded_checkpoint, checkpoint

cdef object Future, running_loop
cdef int BY_USER

cdef class StreamIO(Receiver):
    cdef readonly object loop  # Set once.
    cdef readonly Connection connection  # Set once.
    cdef bytes _input  # Loop thread only.
    cdef object _input_waiter, _drain_waiter  # Loop thread only.
    cdef Py_ssize_t _taken
    cdef public flag is_closed
    cdef flag _is_receiving, _is_sending, _has_got_eof, _has_sent_eof

    @cython.locals(data=bytes)
    cpdef bytes take(self, Py_ssize_t max_bytes)
    cpdef bytes peek(self, Py_ssize_t max_bytes)
    cpdef skip(self, Py_ssize_t count)
    cdef _drop_if_taken(self)
    cpdef on_data(self, data)
    cdef _stop_reading(self)
    cpdef require_open(self)
    cdef _raise_for_ending(self)

cdef _wake(waiter)
