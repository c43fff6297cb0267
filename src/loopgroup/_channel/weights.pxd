cimport cython

cdef tuple _SCALARS, _COLLECTIONS, _SHARED
cdef Py_ssize_t _MOST_PARTS

@cython.locals(size=Py_ssize_t, parts=list)
cpdef Py_ssize_t size_of(message, Py_ssize_t fallback) except -1
cdef bint _add_contents(whole, list parts) except -1
