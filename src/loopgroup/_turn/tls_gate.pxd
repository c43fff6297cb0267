cimport cython

cdef int _FEWEST_RECORDS

@cython.final
cdef class TlsGate:
    cdef object _held  # Loop thread only.
    cdef int small_records, _to_skip, _next_skip
    cdef long long _steps_before
    cdef enter(self, long long steps)
    cdef leave(self, long long steps)
    cdef end_batch(self, long long steps)
