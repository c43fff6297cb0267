cimport cython

cdef object copy_context, heappop, heappush

cdef class Doorbell:
    cdef readonly object lock
    cdef public object wake
    cdef public bint asleep
    cdef readonly long long wakeups
    cpdef ring(self)

cdef class Runnable:
    cdef object __weakref__
    cpdef run(self)

cdef class Handle(Runnable):
    cdef public object callback, context
    cdef public tuple args
    cdef public bint is_cancelled
    cpdef run(self)

@cython.locals(handle=Handle)
cpdef Handle new_handle(callback, tuple args, context)

cdef class TimerHeap

cdef class TimerHandle(Handle):
    cdef readonly double deadline
    cdef TimerHeap heap

cdef class TimerHeap:
    cdef list _entries
    cdef readonly Py_ssize_t live
    cdef readonly long long next_rank
    cdef readonly double earliest
    @cython.locals(timer=TimerHandle)
    cpdef TimerHandle add(self, double deadline, long long rank, callback, tuple args, context)
    cdef note_cancelled(self)
    cpdef pop_due(self, double now, list due)
    cpdef double next_deadline(self) except? -1

cdef TimerHandle _timer_of(tuple entry)

cdef class Callbacks:
    cdef readonly Doorbell doorbell
    cdef readonly object now
    cdef readonly list ready
    cdef readonly TimerHeap timers
    cdef list _foreign
    cdef bint has_foreign, closed
    cdef TimerHandle _add_timer(self, double when, callback, tuple args, context)
    cpdef bint post(self, Handle handle) except -1
    cdef admit_foreign(self)
