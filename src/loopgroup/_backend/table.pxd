cimport cython

cdef object _get_running_loop

@cython.final
cdef class BackendTable(dict):
    pass
