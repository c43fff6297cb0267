cimport cython

from .callbacks cimport Callbacks, Runnable, get_ident
from .job cimport Job
from .timers cimport Timers
from .waker cimport Waker

cdef extern from "Python.h":
    Py_ssize_t length_of "PyDict_GET_SIZE"(queue)

cdef double inf
cdef bint _IS_COMPILED
cdef object _FORKED, _OPEN, _JOB, _AWAITED_JOB, _WAIT, _BYPASS
cdef int _QUEUED, _RUNNING, _ENDED

@cython.final
cdef class JobQueue:
    cdef readonly object name, lock, lifecycle, failures  # Set once.
    cdef readonly Timers timers  # Set once.
    cdef readonly list on_idle  # Set once.
    cdef readonly dict holders  # Set once.
    cdef readonly Py_ssize_t pending
    cdef readonly double newest_at
    cdef public object library, report, once_timeout  # Set once.
    cdef public unsigned long thread_id
    cdef Callbacks _callbacks  # Set once.
    cdef Waker _waker  # Set once.
    cdef double _max_pending
    cdef object _queue, _tail, _line  # Set once.
    cdef set _unfinished  # Set once.
    cdef bint _is_held

    cdef bint _is_open(self) except -1
    cpdef _offer(self, Job job, when_full, admitted)
    cdef _enqueue(self, Job job, bint takes_room)
    cdef _wake_if_runnable(self)
    cdef _free_room(self, Job job)
    cpdef bint is_empty(self) except -1
    cpdef bint is_runnable(self) except -1
    cdef Py_ssize_t begin_batch(self) except -1
    @cython.locals(job=Job)
    cdef Runnable take(self)
    cdef Py_ssize_t count_tail(self) except -1
    cdef Runnable take_tail(self)
    cpdef finish(self, Job job, ending)
    cdef _end(self, Job job, ending)
    @cython.locals(caller=cython.ulong)
    cpdef bint is_current(self) except -1
    cpdef refuse_if_forked(self)
