cimport cython

from .._turn.callbacks cimport drop_front

cdef bint _IS_COMPILED

@cython.final
cdef class Fifo:
    cdef list _items  # Set once.
    cdef Py_ssize_t _first, count
    cdef append(self, item)
    cdef first(self)
    cdef last(self)
    cdef replace_first(self, item)
    cdef pop(self)
