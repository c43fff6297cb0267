cimport cython
from cpython.time cimport monotonic

from .._turn.callbacks cimport new_context, new_handle
from .._turn.poller cimport Watch
from .._turn.turn cimport Turn
from . cimport sockets
from .ownership cimport Ownership
from .reader cimport Reader
from .receiver cimport Receiver, flag
from .tls cimport Tls
from .writer cimport Writer

cdef object _READING, _DISCARDING, _WRITING, _BROKEN, _CLOSING, _CLOSED, _ABORTED
cdef object Event, Input, Output, linger, os_error
cdef dict _MOVES_BY_EVENT
cdef int _BYTES_AND_EOF, BY_BACKLOG, READ, WRITE
cdef double inf
cdef Py_ssize_t _SMALL

cdef class Connection(Watch):
    cdef public Turn turn  # Loop thread only.
    cdef public Receiver receiver  # Loop thread only.
    cdef public Reader reader  # Set once.
    cdef public Writer writer  # Set once.
    cdef public object local_address, remote_address  # Set once its channel or transport is made.
    cdef public object progress, ending_timer  # Loop thread only.
    cdef public Ownership ownership  # Set once.
    cdef readonly object input, output  # Any thread: enum members, which are never freed.
    cdef readonly object error  # Set once.
    cdef public double last_read
    cdef public Py_ssize_t low_water, high_water, backlog_limit
    cdef public flag sends_when_full, allows_truncation, lost_output, dropped_write
    cdef readonly flag closing, closed, writable
    cdef flag _is_queued, _is_send_queued, _reports_drain

    @cython.locals(moves=dict)
    cdef _move(self, event)
    cpdef collect(self, event)
    cpdef run_soon(self)
    cpdef run(self)
    @cython.locals(tls=Tls, size=Py_ssize_t)
    cdef _run_tls(self)
    @cython.locals(interest=int, reads=bint)
    cpdef int wanted_interest(self) except -1
    cpdef bint may_drain(self) except -1
    cdef _discard_output(self)
    @cython.locals(interest=int)
    @cython.final
    cdef _follow_demand(self)
    cpdef set_paused(self, int reason, bint is_paused)
    cdef _note_demand(self)
    cpdef bint takes_input(self) except -1
    cpdef bint has_input(self) except -1
    cpdef deliver(self)
    cdef _deliver_end(self)
    cdef _fail_input(self, error)
    @cython.locals(limit=Py_ssize_t, waiting=Py_ssize_t, is_over=bint)
    cpdef check_backlog(self)
    cpdef write(self, data)
    cdef _cross_high_water(self)
    cpdef flush(self)
    @cython.final
    cdef _send_soon(self)
    cpdef next_payload(self)
    cpdef bint awaits_send(self) except -1
    @cython.final
    cdef bint _is_watched(self) except -1
    cpdef note_sent(self, Py_ssize_t count)
    cpdef send_now(self)
    @cython.final
    cdef _note_progress(self, long long sent_before)
    cpdef follow_up_soon(self)
    cdef _follow_up_send(self)
    cdef _finish_output(self)
    cpdef end_output(self, event)
    cpdef abort(self, error=*, bint may_linger=*)
    cpdef finish(self, event)
    cpdef release_socket(self)
