cimport cython

from .waker cimport Waker

cdef extern from "pythread.h":
    unsigned long get_ident "PyThread_get_thread_ident"()

cdef object _new_context, _run_in, copy_context, heappop, heappush
cdef double inf

cdef class Runnable:
    cdef object __weakref__
    cpdef run(self)

cdef class Handle(Runnable):
    cdef public object callback, context
    cdef tuple _args
    cdef object _only_arg
    cdef public bint is_cancelled
    cpdef set_call(self, callback, tuple args)
    cpdef run(self)

@cython.locals(handle=Handle)
cpdef Handle new_handle(callback, tuple args, context)

cdef class TimerHeap
cdef class Callbacks

cdef class TimerHandle(Handle):
    cdef readonly double deadline
    cdef TimerHeap heap

@cython.locals(timer=TimerHandle)
cpdef TimerHandle new_timer(TimerHeap heap, double deadline, callback, tuple args, context)

@cython.final
cdef class TimerHeap:
    cdef Callbacks owner
    cdef list _entries
    cdef readonly Py_ssize_t live
    cdef readonly long long next_rank
    cpdef push(self, TimerHandle timer, long long rank)
    cdef note_cancelled(self)
    cpdef pop_due(self, double now, list due)
    cpdef double next_deadline(self) except? -1

cdef TimerHandle _timer_of(tuple entry)

@cython.final
cdef class Callbacks:
    cdef readonly Waker waker
    cdef object _wrong_thread
    cdef public unsigned long thread_id
    cdef public bint is_strict
    cdef readonly object now
    cdef readonly list ready
    cdef readonly TimerHeap timers
    cdef list _foreign
    cdef bint has_foreign, closed
    cdef TimerHandle _add_timer(self, double when, callback, tuple args, context)
    @cython.locals(owner=cython.ulong)
    cpdef bint is_foreign(self) except -1
    @cython.locals(waker=Waker)
    cpdef bint post(self, Handle handle) except -1
    cdef admit_foreign(self)
