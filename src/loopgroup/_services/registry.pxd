cimport cython

cdef bint _IS_INTERPRETED

@cython.final
cdef class Registry:
    cdef object _on_empty  # Set once.
    cdef set _members  # Set once.
    cdef long long _limit
    cdef readonly long long connections, accepted, refused, peer_errors, handler_errors
    cdef readonly bint is_draining, is_aborting
    cdef cython.pymutex _lock
    cpdef bint take_place(self) except -1
    cpdef join(self, member)
    @cython.locals(is_last=bint)
    cpdef leave(self, member, bint has_peer_failed)
    @cython.locals(members=list)
    cpdef drain(self)
    @cython.locals(members=list)
    cpdef abort(self)
