cimport cython
from cpython.time cimport monotonic

from .callbacks cimport Callbacks, Handle, Runnable

cdef list _NO_SENDS
cdef object _describe

cdef class Watch(Runnable):
    cdef public int fd, interest
    cdef readonly object sock  # Set once.
    cpdef collect(self, event)
    cpdef next_payload(self)
    cpdef bint awaits_send(self) except -1
    cpdef note_sent(self, Py_ssize_t count)
    cpdef send_now(self)

@cython.final
cdef class Poller:
    cdef readonly object selector  # Holding the waker's lock, or on the loop.
    cdef object _open  # Loop thread only.
    cdef Callbacks _callbacks  # Set once.
    cdef readonly dict watches  # Set once.
    cdef readonly set lingering  # Set once.
    cdef list flushed  # Loop thread only.
    cdef double flushed_at
    cdef int _lone_fd
    cdef long long _flushes, _flushes_before
    cdef readonly long long rebuilds
    cpdef set_interest(self, Watch watch, int interest)
    cdef _evict_stale(self, fd)
    cdef send_soon(self, Watch watch)
    cdef bint note_flush(self, Watch watch) except -1
    @cython.locals(
        senders=list, sends=list, events=list,
        found=Py_ssize_t, count=Py_ssize_t, index=Py_ssize_t, watch=Watch,
    )
    cdef Py_ssize_t exchange(self, timeout, bint select) except -1
    @cython.locals(found=Py_ssize_t, index=Py_ssize_t, target=Watch, has_stale=bint)
    cdef Py_ssize_t _hand_out(self, list events) except -1
