cimport cython

from .connection cimport Connection

cdef object get_ident

cdef class Pipeline

cdef class HandlerContext:
    cdef readonly Pipeline pipeline
    cdef readonly object handler, name
    cdef public object _overrides
    cdef public bint is_removed, _is_catching
    cdef public HandlerContext _next, _previous, _reader, _completer, _writer, _flusher
    cpdef HandlerContext _after(self, event)
    cpdef HandlerContext _before(self, event)
    cpdef _pass_read(self, message)
    cpdef _pass_read_complete(self)
    cdef _pass_write(self, message)
    cdef _pass_flush(self)

cdef class Pipeline:
    cdef readonly object channel, _sink
    cdef readonly HandlerContext _head, _tail
    cdef Connection _connection
    cdef public unsigned long _thread_id
    cdef public long long _unkept_bytes
    cdef bint _is_finished
    @cython.locals(caller=cython.ulong)
    cpdef bint _is_owner(self) except -1
