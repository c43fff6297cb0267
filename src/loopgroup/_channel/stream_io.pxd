cimport cython

from .._bridge.waiter cimport Host, Waiter, checkpoint, checkpoint_under, is_trio_task, new_waiter
from .core cimport Core
from .inbox cimport Inbox

cdef object FEEDER, NOTHING, trio
cdef int CALL, BY_HELD_ERROR, _EOF, _STREAM_CLOSE

@cython.locals(waiter=Waiter, has_error=bint)
cdef Waiter _enter(Core core, Inbox inbox)
cdef bint _is_ready(Core core, Inbox inbox) except -1
cdef bint _is_held(Core core) except -1
cdef Inbox _begin_receiving(Core core, Py_ssize_t max_bytes)
cdef _end_receiving(Core core, bint was_interrupted)
@cython.locals(is_over=bint)
cdef _take(Core core, Inbox inbox, Py_ssize_t max_bytes, bint is_iterating)
@cython.locals(host=Host)
cdef bint _is_trio_task(Core core) except -1
cdef bint _has_room(Core core) except -1
cdef _send(Core core, item)
cpdef end_sending(Core core, bint has_waited)
cdef Host _known_host(Core core)
cpdef begin_sending(Core core, bint is_exclusive)
cpdef require_stream(Core core)
cpdef raise_send_error(Core core, bint or_for_ended)
