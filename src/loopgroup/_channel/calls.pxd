cimport cython

@cython.final
cdef class Calls:
    cdef list _items
    cdef Py_ssize_t _first
    cpdef bint is_empty(self) except -1
    cpdef append(self, tuple call)
    @cython.locals(items=list, first=Py_ssize_t, end=Py_ssize_t, limit=Py_ssize_t, index=Py_ssize_t)
    cpdef list take(self, Py_ssize_t most)
