from .._channel.connection cimport Connection
from .._channel.face cimport Face

cdef class ProtocolFace(Face):
    cdef readonly object loop, context, protocol
    cdef public object write_refusal, after_close, on_error
    cdef Connection _connection
    cdef object _sink, _transport
    cdef public bint close_pending
    cdef bint _is_buffered, _told_to_pause
    cpdef on_data(self, data)
