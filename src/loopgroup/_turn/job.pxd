cimport cython

from .callbacks cimport Runnable

cdef object CoroutineType, Value, copy_context, current_async_library_cvar, drive, monotonic
cdef int _NEW, _RUNNING, _ENDED

cpdef travelling_context()

cdef class Job(Runnable):
    cdef readonly object queue  # Set once.
    cdef object _lock  # Set once.
    cdef readonly double created_at
    cdef object _fn, _context, _future, _task, _task_cancel  # Holding _lock.
    cdef tuple _args  # Holding _lock.
    cdef public object on_end, origin  # Holding _lock, once it has been offered.
    cdef public object ending  # Any thread: the one that ends it, and then the one that is told.
    cdef object _scope  # Loop thread only.
    cdef public int stage
    cdef public bint stop_requested
    cdef bint is_async, takes_room, _has_task_cancel
    cpdef end(self, ending)
    cpdef run(self)
    cdef _spawn(self, coroutine, context)
    cdef _set_task(self, task)

cdef _name_of(coroutine)
