cimport cython

from .waker cimport Waker

cdef extern from "pythread.h":
    unsigned long get_ident "PyThread_get_thread_ident"()

# What contextvars does, without the cost of calling it from Python.
cdef extern from "Python.h":
    object copy_context "PyContext_CopyCurrent"()
    object new_context "PyContext_New"()

cdef extern from *:
    """
    static inline PyObject *
    call_in_context(PyObject *context, PyObject *fn, PyObject *only_arg_or_null)
    {
        PyObject *args[] = {NULL, only_arg_or_null};
        size_t count = (only_arg_or_null != NULL) | PY_VECTORCALL_ARGUMENTS_OFFSET;
        if (PyContext_Enter(context) < 0) {
            return NULL;
        }
        PyObject *result = PyObject_Vectorcall(fn, args + 1, count, NULL);
        if (PyContext_Exit(context) < 0) {
            Py_CLEAR(result);
        }
        return result;
    }
    #define call_in_context_bare(context, fn) call_in_context(context, fn, NULL)
    #define drop_list_front(items, count) PyList_SetSlice(items, 0, count, NULL)
    """
    # _lists.drop_front() with no slice object, whose making could start the collector.
    int drop_front "drop_list_front"(list items, Py_ssize_t count) except -1
    object call_in "call_in_context_bare"(context, fn)
    object call_with_in "call_in_context"(context, fn, arg)

cdef object _NO_ARG, heappop, heappush
cdef int _WAITING, _DUE, _SPENT
cdef double inf

cdef class Runnable:
    cdef object __weakref__
    cpdef run(self)

cdef class Handle(Runnable):
    cdef public object callback  # Set once, but see TimerHandle.
    cdef public object context  # Set once.
    cdef object _first  # Set once, but see TimerHandle.
    cdef tuple _rest  # Set once, but see TimerHandle.
    cdef public bint is_cancelled
    cpdef set_call(self, callback, tuple args)
    cpdef run(self)

@cython.locals(handle=Handle)
cpdef Handle new_handle(callback, tuple args, context)
@cython.locals(handle=Handle)
cdef Handle _new_handle(callback, first, tuple rest, context)

cdef class TimerHeap
cdef class Callbacks

cdef class TimerHandle(Handle):
    cdef readonly double deadline
    cdef TimerHeap heap  # Set once.
    cdef int stage
    cpdef run(self)

@cython.locals(timer=TimerHandle)
cpdef TimerHandle new_timer(TimerHeap heap, double deadline, callback, tuple args, context)

@cython.final
cdef class TimerHeap:
    cdef Callbacks owner  # Set once.
    cdef list _entries  # Set once.
    cdef readonly Py_ssize_t live
    cdef readonly long long next_rank
    cpdef push(self, TimerHandle timer, long long rank)
    cdef note_cancelled(self)
    cdef clear(self)
    cpdef pop_due(self, double now, list due)
    cdef pop_before(self, double when, long long rank, list due)
    cdef _pop_first(self, list due)
    cpdef double next_deadline(self) except? -1

cdef TimerHandle _timer_of(tuple entry)

@cython.final
cdef class Callbacks:
    cdef readonly Waker waker  # Set once.
    cdef object _wrong_thread  # Set once.
    cdef public unsigned long thread_id
    cdef public bint is_strict
    cdef readonly object now  # Set once.
    cdef readonly list ready  # Set once.
    cdef readonly TimerHeap timers  # Set once.
    cdef cython.pymutex _mutex
    cdef list _foreign  # Holding _mutex.
    cdef bint has_foreign, closed
    cdef TimerHandle _add_timer(self, double when, callback, tuple args, context)
    @cython.locals(owner=cython.ulong)
    cpdef bint is_foreign(self) except -1
    cpdef bint post(self, Handle handle) except -1
    @cython.locals(fresh=list, arrived=list)
    cdef admit_foreign(self)
