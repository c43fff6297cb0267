from .._socket.connection cimport Connection
from .._socket.receiver cimport Receiver
from .._turn.callbacks cimport Callbacks, call_with_in

cdef int BY_CLOSE, BY_SENDFILE, BY_USER

cdef class ProtocolAdapter(Receiver):
    cdef readonly object loop  # Set once.
    cdef Connection _connection  # Set once.
    cdef Callbacks _callbacks  # Set once.
    cdef object context, _protocol, _transport  # Loop thread only.
    cdef public object after_close, on_error  # Loop thread only.
    cdef public double close_timeout
    cdef public bint is_close_pending, can_half_close, has_written_eof, is_sending_file
    cdef readonly bint is_told_to_pause
    cdef bint _is_buffered, _is_connected
    cpdef set_protocol(self, protocol)
    cpdef on_closed(self, error)
    cpdef on_data(self, data)
    cpdef bint is_closing(self) except -1
