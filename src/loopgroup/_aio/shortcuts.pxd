cimport cython

from .._turn.turn cimport Turn

cdef object Future, Task

@cython.final
cdef class Shortcuts:
    cdef object _loop  # Set once.
    cdef Turn _turn  # Set once.
    cdef public bint makes_tasks
