cimport cython
from cpython.time cimport monotonic

from .._bridge.parking_lot cimport ParkingLot
from .._pipeline.context cimport Chain
from .._socket cimport closing
from .._socket.connection cimport Connection
from .._socket.receiver cimport flag
from .._turn.turn cimport Turn
from .inbox cimport Inbox
from .outbox cimport Outbox, Request
from .watchers cimport Watchers
from .weights cimport size_of

cdef object _WRITING, _INPUT_ENDED, _serials, logger, weakref, PeerError, Decoded
cdef int _NOT_ENDING, _EOF, _CLOSE, _STREAM_CLOSE, BY_FULL_INBOX, BY_SETUP
cdef int CALL, CLOSE, FLUSH, FOLLOWS, OUTPUT, SEND
cdef double inf
cdef bint _IS_INTERPRETED

cdef class Core(Chain):
    cdef readonly Inbox inbox  # Set once.
    cdef readonly Outbox outbox  # Set once.
    cdef readonly object send_errors  # Set once.
    cdef Watchers _watchers  # Set once.
    cdef object _holds, __weakref__  # Set once.
    cdef Turn _turn  # Holding _lock.
    cdef object _stream  # Holding _lock.
    cdef public object handle, service, half_closure, downstream  # Loop thread only.
    cdef object _hello  # Loop thread only.
    cdef readonly long long serial, drained, bytes_read
    cdef long long _unkept, _drain, _drains
    cdef public double close_timeout
    cdef readonly int ending
    cdef cython.pymutex _lock  # One byte, so it goes with the flags.
    cdef readonly flag has_stream, is_closed, is_draining, saw_eof
    cdef public flag is_held, is_marked, is_receiving, is_sending, told_of_loss, was_interrupted
    cdef flag _has_deadline, _has_failed, _was_writable

    cpdef start(self, initializer, channel)
    cpdef Turn turn(self)
    cpdef refuse_if_forked(self)
    @cython.locals(outbox=Outbox)
    cpdef bint ask(self, fn, argument, int kind) except -1
    cpdef bint post(self, fn, argument, int kind) except -1
    @cython.locals(last=Request, is_same=bint)
    cdef Request _same_request(self, fn)
    cpdef run_outbox(self, double until)
    cpdef bint is_outbox_empty(self) except -1
    @cython.locals(fresh=Outbox)
    cpdef Outbox open_outbox(self)
    @cython.locals(fresh=Inbox)
    cpdef Inbox open_inbox(self)
    cdef _wake(self, ParkingLot lot)
    @cython.locals(inbox=Inbox)
    cpdef wake_receivers(self)
    @cython.locals(fresh=Watchers)
    cpdef Watchers watchers(self)
    @cython.locals(watchers=Watchers)
    cdef _wake_watchers(self)
    @cython.locals(outbox=Outbox)
    cpdef wake_senders(self)
    cpdef on_data(self, data)
    @cython.locals(unkept=cython.longlong, is_raw=bint, inbox=Inbox)
    cpdef keep(self, message)
    cpdef bint is_input_over(self) except -1
    cpdef bint allows_half_closure(self) except -1
    @cython.locals(is_bare=bint)
    cpdef close_if_input_ended(self)
    cdef _check_hello(self)
    cpdef list timers(self)
    @cython.locals(connection=Connection, outbox=Outbox, is_congested=bint)
    cpdef bint is_writable(self) except -1
    cpdef bint is_output_over(self) except -1
    cpdef Py_ssize_t waiting_bytes(self) except -1
    @cython.locals(outbox=Outbox)
    cdef bint may_send_now(self) except -1
    cpdef send(self, message)
    cdef bint _after_file(self, fn, argument, int kind) except -1
    cpdef flush_in_turn(self)
    cpdef close(self, timeout)
    cpdef flush_and_close(self, bint is_by_stream)
    cdef _advance(self, int ending)
    @cython.locals(connection=Connection)
    cpdef _close_within(self, timeout)
    cpdef bint holds_close(self, close) except -1
    cdef double _stall_limit(self) except? -1
    cpdef close_socket(self, _nothing)
    @cython.locals(connection=Connection)
    cpdef on_closed(self, error)
    @cython.locals(watchers=Watchers)
    cdef _release(self)
    cdef _drop_input(self)
    cpdef close_future(self)
    cpdef report(self, error)

@cython.locals(outbox=Outbox, turn=Turn)
cdef bint _enqueue(Core core, Request request) except -1
