cimport cython

from .._turn.callbacks cimport drop_front

@cython.final
cdef class Calls:
    cdef list _items  # Set once.
    cdef Py_ssize_t _first
    cpdef append(self, tuple call)
    @cython.locals(items=list, end=Py_ssize_t)
    cpdef take(self, Py_ssize_t most, list calls)
    @cython.locals(index=Py_ssize_t)
    cpdef copy_to(self, list calls)
    cpdef clear_into(self, list calls)
    cpdef last(self)
