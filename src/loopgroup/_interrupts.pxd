cimport cython

cdef extern from "pythread.h":
    unsigned long get_ident "PyThread_get_thread_ident"()

cdef object getsignal, set_handler
cdef tuple _SIGNALS

cdef class _MainThread:
    cdef unsigned long ident
    cdef bint is_deferring
    cdef dict stand_ins, deferred  # Main thread only.

cdef _MainThread _main

cdef class _StandIn:
    cdef object handler  # Main thread only.

cpdef bint on_main_thread() except -1
cdef _begin()
cdef _end()
@cython.locals(stand_in=_StandIn)
cdef _swap_handlers()
@cython.locals(stand_in=_StandIn)
cdef _restore_handlers()
