cimport cython

cdef object get_ident

@cython.final
cdef class _Guard:
    cdef object _loop, _policy, _stock, _thread_id  # Set once.
    cdef public Py_ssize_t blocks
