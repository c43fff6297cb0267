cimport cython

cdef object Future
cdef double _IDLE_SECONDS, inf

cdef class Call:
    cdef object loop  # Set once.
    cdef object future, fn, result, error  # Any thread: the one that has the call.
    cdef tuple args  # Any thread: the one that has the call.
    cdef bint is_limited, is_admitted
    cdef prepare(self, loop, fn, tuple args)
    cdef invoke(self)
    cdef execute(self)
    cdef let_go(self)
    cdef report(self)
    cdef post(self, callback)
    cpdef deliver(self)
    cdef translate(self, error)

cdef class _ExecutorCall(Call):
    cdef invoke(self)
    cdef translate(self, error)

@cython.final
cdef class _Worker:
    cdef object signal, thread  # Set once.
    cdef double idle_since
    cdef bint is_dismissed
    cdef readonly bint is_for_executor

@cython.final
cdef class Pool:
    cdef object __weakref__
    cdef object _now, _lock  # Set once, and again in a forked child.
    cdef set _workers  # Holding _lock.
    cdef object _idle, _ready, _backlog  # Holding _lock.
    cdef list _leaving, _joiners  # Holding _lock.
    cdef Py_ssize_t _limit, _kept, _admitted, _limited
    cdef bint _is_loop_running, _is_waking
    @cython.locals(call=_ExecutorCall)
    cpdef submit_limited(self, loop, fn, tuple args)
    cdef submit(self, Call call)
    @cython.locals(worker=_Worker)
    cdef bint _offer(self, Call call) except -1
    cdef _Worker _choose_worker(self)
    @cython.locals(worker=_Worker)
    cdef _dismiss_spare(self, double idle_before)
    @cython.locals(call=Call, following=Call)
    cpdef _work(self, _Worker worker)
    @cython.locals(call=Call, helper=_Worker)
    cdef Call _take(self, _Worker worker, Call finished)
    @cython.locals(call=Call)
    cpdef cancel_backlog(self)
    @cython.locals(worker=_Worker)
    cpdef add_worker(self, bint is_for_executor)
