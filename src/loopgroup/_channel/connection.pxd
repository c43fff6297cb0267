cimport cython

from .._turn.poller cimport Watch
from .._turn.turn cimport Turn
from .face cimport Face
from .outbound cimport Outbound

cdef class Connection(Watch):
    cdef public Turn turn
    cdef public Face face
    cdef public Outbound outbound
    cdef public object _unread, _input_end, _when_drained, _close_timer, error, _earlier_error
    cdef public int pauses
    cdef public Py_ssize_t low_water, high_water
    cdef public double last_read, last_send
    cdef public bint _queued, _read_requested, input_closed, sends_when_full, writable
    cdef public bint output_closed, _send_queued, _blocked, _progressed, _fin_pending
    cdef public bint _notes_activity, closing, closed, lost_output

    cpdef pause(self, int reason)
    cpdef resume(self, int reason)
    cpdef bint is_deaf(self) except -1
    cpdef bint _wants_input(self) except -1
    cdef _reconsider_input(self)
    cpdef _queue(self)
    cpdef _deliver(self)
    @cython.locals(interest=int)
    cpdef _update_interest(self)
    cpdef _watch(self, int interest)
    cpdef write(self, data)
    cpdef _cross_high_water(self)
    cpdef flush(self)
    cpdef _send_soon(self)
    cdef bint _watches_progress(self) except -1
    cpdef collect(self, finding)
    cpdef run(self)
    cpdef next_payload(self)
    cpdef bint awaits_send(self, Py_ssize_t size) except -1
    cpdef note_sent(self, Py_ssize_t count, Py_ssize_t size)
    cpdef send_now(self)
