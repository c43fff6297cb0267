cimport cython
from cpython.time cimport monotonic

from .._bridge.waiter cimport Host
from .callbacks cimport Callbacks, Runnable, drop_front
from .tls_gate cimport TlsGate
from .deadlines cimport Deadlines
from .jobs cimport JobQueue
from .poller cimport Poller
from .timers cimport Timers
from .waker cimport Waker

cdef object InternalCall
cdef double SEND_DELAY, LONGEST_SLEEP, FOREVER, RECENT
cdef int JOBS_PER_LOOK, TURNS_PER_CALL, TURNS_TO_REPLY

@cython.final
cdef class Turn:
    cdef readonly object name, now  # Set once.
    cdef readonly JobQueue jobs  # Set once.
    cdef readonly Waker waker  # Set once.
    cdef readonly Callbacks callbacks  # Set once.
    cdef readonly Poller poller  # Set once.
    cdef TlsGate tls_gate  # Set once.
    cdef readonly Deadlines deadlines  # Set once.
    cdef readonly set connections  # Set once.
    cdef public object handle, debug_runner  # Set once.
    cdef public object select_strategy, on_connection_gone, current_channel  # Loop thread only.
    cdef public Host host  # Loop thread only.
    cdef public list when_idle  # Loop thread only.
    cdef public bint survives_exit, stopping, is_running
    cdef readonly bint selecting, is_in_job
    cdef readonly long long turns, steps
    cdef readonly double busy_seconds
    cdef bint _manual_time, _expects_reply
    cdef long long _io_ratio, _rebuild_threshold, _empty_selects, _select_failures
    cdef long long _turns_since_poll
    cdef double _max_sleep, _counted_until, _waited, _polled_at

    @cython.locals(_=int)
    cpdef run_some(self)
    @cython.locals(now=double)
    cpdef run_once(self)
    @cython.locals(now=double)
    cdef _count_busy_time(self)
    @cython.locals(
        busy=bint, may_sleep=bint, select=bint, woken=bint, timeout=double, waited=double,
        queued=Py_ssize_t, found=Py_ssize_t,
    )
    cdef double _select(self) except? -1
    cpdef expect_reply(self)
    cdef bint _can_skip_poll(self) except -1
    @cython.locals(now=double)
    cdef bint _has_recent_poll(self) except -1
    @cython.locals(
        deadline=double, timeout=double, remaining=double, has_work=bint, timers=Timers,
        armed=cython.longlong, live=Py_ssize_t, callbacks=Callbacks,
    )
    cdef double _prepare_to_sleep(self) except? -1
    cdef double read_clock(self) except? -1
    @cython.locals(deadline=double)
    cpdef double next_deadline(self) except? -1
    @cython.locals(ready=list, batch=list, index=Py_ssize_t, item=Runnable)
    cpdef run_batch(self)
    @cython.locals(now=double)
    cpdef run_step(self, Runnable item)
    @cython.locals(deadline=double, count=Py_ssize_t)
    cdef _run_jobs(self, double io_seconds)
