cimport cython

cdef Py_ssize_t JOIN_LIMIT

cdef class Outbound:
    cdef list _chunks
    cdef Py_ssize_t _flushed_chunks
    cdef public Py_ssize_t flushed_size, size
    cdef add(self, bytes data)
    cpdef flush(self)
    @cython.locals(count=Py_ssize_t, total=Py_ssize_t)
    cpdef front(self)
    cpdef consume(self, Py_ssize_t count)
    cpdef drop_unflushed(self)
