cimport cython

from .._bridge.waiter cimport Host
from .._compat.trio cimport GuestRun
from .._turn.callbacks cimport Callbacks, Handle, TimerHandle
from .._turn.turn cimport Turn

cdef double _TRIOS_LONGEST_WAIT, inf

@cython.final
cdef class TrioDriver:
    cdef Turn _turn  # Set once.
    cdef Callbacks _callbacks  # Set once.
    cdef GuestRun _run  # Set once.
    cdef Host _host  # Set once.
    cdef Handle _ticker  # Set once.
    cdef TimerHandle _timer  # Loop thread only.
    cdef object _on_end, _context  # Set once.
    cdef bint _is_manual, _is_queued, _has_io
    cdef double _wait_ends
    cpdef _tick_soon(self)
    @cython.locals(has_io=bint, timed_out=bint, timeout=double, ends=double)
    cpdef _tick(self)
