cimport cython

cdef Py_ssize_t _SMALL, _BLOCK_SIZE, _MOST_CHUNKS, _MOST_BYTES

cdef list _NONE

# Only a file region could be part of a cycle, and a close drops those.
@cython.no_gc
@cython.final
cdef class Outbound:
    cdef list _chunks  # Loop thread only.
    cdef int _first
    cdef public int regions
    cdef public Py_ssize_t flushed_size, size, offered
    @cython.locals(size=Py_ssize_t)
    cpdef add(self, bytes data)
    cpdef flush(self)
    cpdef bint has_flushed(self) except -1
    @cython.locals(index=Py_ssize_t, total=Py_ssize_t, parts=list)
    cpdef front(self)
    @cython.locals(size=Py_ssize_t)
    cpdef consume(self, Py_ssize_t count)
    cdef _drop_first(self)
    cpdef drop_unflushed(self)
    cpdef clear(self, error)

cpdef snapshot(message)
