cimport cython

from .._aio.pool cimport Call, Pool
from .._tasks.caller cimport Caller
from .._tasks.checkpoints cimport checkpoint, require_tasks
from .._tasks.permits cimport Permits
from .._tasks.scope cimport new_scope

cdef object copy_context, current_async_library_cvar
cdef object this_worker, threadlocals
cdef double inf

@cython.final
cdef class LoopThreads:
    cdef Pool pool  # Set once.
    cdef Permits permits  # Set once.
    cdef object limiter, token  # Set once.

cdef LoopThreads _loop_threads()

cdef class _AnyioCall(Call):
    cdef Caller caller  # Any thread: the one that has the call.
    cdef object context, token  # Any thread: the one that has the call.
    cdef Permits permits  # Set once.
    cdef object lent, delivered  # Loop thread only.
    cdef bint take_free_token(self) except -1
    cdef invoke(self)
    cdef let_go(self)
    cdef report(self)
    cpdef deliver(self)
    cdef _give_back_our_token(self)
    cdef _give_back_other_token(self)
    cdef submit(self, LoopThreads threads, fn, tuple args)

@cython.locals(call=_AnyioCall)
cdef _AnyioCall _new_call(Permits permits)
