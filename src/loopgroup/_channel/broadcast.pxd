cimport cython

from .._socket.writer cimport Writer
from .core cimport Core
from .outbox cimport Outbox, Request

cdef Py_ssize_t _LOOP_ALLOWANCE
cdef int WRITE

@cython.locals(
    core=Core, writer=Writer, count=Py_ssize_t, backlog=Py_ssize_t, batch=list, request=Request
)
cpdef tuple broadcast(
    tuple members, message, Core exclude, Py_ssize_t max_backlog, Py_ssize_t lag_mark, Py_ssize_t extra
)
@cython.locals(writer=Writer, outbox=Outbox)
cdef bint _is_slow(Core core, Py_ssize_t max_backlog, Py_ssize_t extra) except -1
@cython.locals(writer=Writer, outbox=Outbox, unsent=Py_ssize_t)
cdef Py_ssize_t _waiting_for_loop(Core core) except? -1
@cython.locals(core=Core)
cpdef _run_outboxes(list batch, double until)
