cimport cython

from .._aio.pool cimport Call, Pool
from .._tasks.caller cimport Caller
from .._tasks.checkpoints cimport checkpoint, require_tasks
from .._tasks.permits cimport Permits
from .._tasks.scope cimport new_scope

cdef object copy_context, current_async_library_cvar, current_task
cdef object this_worker, threadlocals
cdef double inf

@cython.final
cdef class LoopThreads:
    cdef Pool pool  # Set once.
    cdef Permits permits  # Set once.
    cdef object limiter, token  # Set once.

cdef LoopThreads _loop_threads()

cdef class _AnyioCall(Call):
    cdef object caller, task_context, token  # Any thread: the one that has the call.
    cdef invoke(self)
    cdef let_go(self)

@cython.locals(call=_AnyioCall)
cdef _submit(LoopThreads threads, Caller caller, fn, tuple args)
