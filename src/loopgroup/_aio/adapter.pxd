from .._channel.connection cimport Connection
from .._channel.receiver cimport Receiver
from .._turn.callbacks cimport Callbacks, call_with_in

cdef int BY_SENDFILE, BY_USER

cdef class ProtocolAdapter(Receiver):
    cdef readonly object loop, context, protocol
    cdef public object write_refusal, after_close, on_error
    cdef Connection _connection
    cdef Callbacks _callbacks
    cdef object _transport
    cdef public double close_timeout
    cdef public bint is_close_pending, can_half_close
    cdef bint _is_buffered, _is_connected, _is_told_to_pause
    cpdef on_data(self, data)
    cpdef bint is_closing(self) except -1
