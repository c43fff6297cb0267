cimport cython

from .._interrupts cimport get_ident

cdef object Future, current_asyncio_task, running_library, running_loop, trio, _YIELD_TO_ASYNCIO
cdef dict modules

cdef class Waiter

@cython.final
cdef class Host:
    cdef readonly object token  # Set once.
    cdef dict waits  # Set once.
    cdef list _due  # Holding _mutex.
    cdef unsigned long thread_id
    cdef readonly bint is_trio
    cdef bint is_pinned, may_skip_poll, _is_told
    cdef cython.pymutex _mutex
    cdef bint runs_on(self, unsigned long thread_id) except -1
    @cython.locals(due=list, is_told=bint)
    cdef post(self, waiter)
    @cython.locals(due=list, is_told=bint)
    cdef post_all(self, list waiters)
    cdef _tell(self, list due)
    cdef _call_soon(self)
    @cython.locals(due=list, waiter=Waiter)
    cpdef _deliver(self)

cpdef bint in_trio() except -1

@cython.locals(host=Host)
cpdef Host current_host()
@cython.locals(host=Host)
cpdef Host declare_no_guest()

cdef class _YieldToAsyncio:
    pass

cpdef bint is_trio_task() except -1

cpdef checkpoint()
@cython.locals(host=Host)
cpdef checkpoint_in_memory()
cpdef checkpoint_under(bint is_trio)

cdef class Waiter:
    cdef Host _host  # Set once.
    cdef object _parked  # Its task's thread only.
    cdef Waiter ahead, behind  # Holding its lot's lock.
    cdef int place
    cdef readonly bint woken
    cdef prepare(self, Host host)
    cpdef wait(self)
    cdef bint is_parked_on(self, unsigned long thread_id) except -1
    @cython.locals(host=Host)
    cpdef on_loop_close(self, give_up)
    @cython.locals(waits=dict)
    cpdef bint end_wait(self) except -1
    cpdef bint is_known_cancelled(self) except -1
    cpdef wake_from(self, unsigned long loop_thread_id)
    cpdef resume(self)

@cython.locals(waiter=Waiter)
cpdef Waiter new_waiter(Host host)

@cython.locals(waiter=Waiter, host=Host)
cpdef wake_all(list waiters, unsigned long loop_thread_id)

cdef class ThreadWaiter(Waiter):
    cdef object _signal  # Set once.
    cpdef wake_from(self, unsigned long loop_thread_id)
