cimport cython

cdef int _NO_REQUEST, _ASKED, _SERVING

@cython.final
cdef class Reader:
    cdef public object records, unread, error
    cdef public bint is_held_above, has_unused
    cdef readonly int pauses
    cdef int _request
    cpdef add(self, data)
    cpdef take(self)
    cpdef Py_ssize_t size(self) except -1
    cpdef bint is_wanted(self) except -1
    cpdef set_paused(self, int reason, bint is_paused)
    cpdef bint claim(self) except -1
    cpdef settle(self)
