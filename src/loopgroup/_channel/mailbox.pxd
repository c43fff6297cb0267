cimport cython

from .._bridge.parking_lot cimport ParkingLot
from .._bridge.waiter cimport Host, Waiter, new_waiter
from .._turn.callbacks cimport get_ident
from .._turn.turn cimport Turn
from .calls cimport Calls
from .._socket.connection cimport Connection
from .inbox cimport Inbox
from .._socket.receiver cimport flag

cdef object _WRITING, NOTHING, Decoded, _serial_lock, _serials
cdef bint _IS_INTERPRETED
cdef Py_ssize_t _LEAST_WEIGHT
cdef int _fork_count

@cython.final
cdef class Mailbox:
    cdef readonly Connection connection  # Set once.
    cdef readonly object owner  # Set once.
    cdef readonly long long serial
    cdef Turn _turn  # Holding _lock.
    cdef Inbox _inbox  # Set once.
    cdef ParkingLot _senders, _watchers  # Set once.
    cdef Calls _calls  # Set once.
    cdef object _stream, _close_future  # Set once.
    cdef set _listeners  # Holding _lock.
    cdef readonly unsigned long thread_id
    cdef list _running  # Holding _lock.
    cdef Py_ssize_t _posted_size, _posted_weight, _buffered_before, _call_count
    cdef readonly Py_ssize_t drains
    cdef public Py_ssize_t drained
    cdef readonly int refusals
    cdef int _forks
    cdef cython.pymutex _lock  # One byte, so it goes with the flags.
    cdef readonly flag has_stream, is_input_over, is_closed, is_used, is_congested
    cdef public flag saw_eof, is_eof_asked, is_draining, is_closing, is_stream_closed

    @cython.locals(caller=cython.ulong)
    cpdef bint is_owner(self) except -1
    cdef Host known_host(self)
    cpdef refuse_if_forked(self)
    cpdef bint post(self, fn, tuple args, Py_ssize_t size=*) except -1
    @cython.locals(fresh=Calls)
    cdef Calls _open_calls(self)
    @cython.locals(size=Py_ssize_t, calls=Calls)
    cpdef Turn enqueue(self, tuple call)
    @cython.locals(calls=Calls, dropped=list)
    cpdef bint abandon(self, Turn turn) except -1
    @cython.locals(calls=list, call=tuple, size=Py_ssize_t)
    cpdef run_next(self, Py_ssize_t count=*)
    cpdef run_posted(self)
    cpdef count_held(self, Py_ssize_t size, int sign)
    cdef _count(self, Py_ssize_t size, int sign)
    @cython.locals(has_room=bint)
    cdef _follow_congestion(self)
    cpdef bint has_backlog(self, Py_ssize_t limit) except -1
    cdef Py_ssize_t _backlog(self) except -1
    cpdef bint is_writable(self) except -1
    cpdef bint is_output_over(self) except -1
    @cython.locals(senders=ParkingLot)
    cpdef wake_senders(self)
    @cython.locals(fresh=Inbox)
    cdef Inbox _open_inbox(self)
    @cython.locals(is_full=bint, inbox=Inbox)
    cpdef put(self, entry)
    @cython.locals(inbox=Inbox, waiter=Waiter, must_resume=bint)
    cpdef Waiter enter_receiver(self, Py_ssize_t refusals)
    @cython.locals(inbox=Inbox, was_full=bint, is_whole=bint)
    cpdef take(self, Py_ssize_t max_bytes)
    @cython.locals(inbox=Inbox)
    cpdef bint pause_unless_awaited(self) except -1
    @cython.locals(inbox=Inbox, entries=list)
    cpdef tuple take_raw(self, bint drop_decoded)
    cpdef close(self, channel)
    cpdef bint has_messages(self) except -1
    @cython.locals(inbox=Inbox)
    cpdef end_input(self)
    @cython.locals(watchers=ParkingLot)
    cpdef wake_watchers(self)
