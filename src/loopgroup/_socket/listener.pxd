cimport cython

from .._turn.turn cimport Turn
from .sockets cimport accept

@cython.final
cdef class Listener:
    cdef readonly object sock  # Set once.
    cdef Turn _turn  # Set once.
    cdef object _fd, _on_accept, _on_error  # Set once.
    cdef public object after_batch  # Loop thread only.
    cdef public bint is_wanted
    cdef readonly Py_ssize_t failures
    cdef Py_ssize_t _least, _batch
    @cython.locals(watches=dict, _=Py_ssize_t, accepted=tuple)
    cpdef accept_up_to(self, Py_ssize_t most)
