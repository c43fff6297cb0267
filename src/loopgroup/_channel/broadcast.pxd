cimport cython

from .core cimport Core
from .mailbox cimport Mailbox
from .weights cimport size_of, snapshot
from .._socket.writer cimport Writer

cdef Py_ssize_t _LOOP_ALLOWANCE

@cython.locals(core=Core, mailbox=Mailbox, writer=Writer, count=Py_ssize_t, batch=list, call=tuple,
               thread_id=cython.ulong)
cpdef tuple broadcast(tuple members, message, Core exclude, Py_ssize_t max_backlog)
@cython.locals(core=Core)
cpdef _run_next(list batch, Py_ssize_t count)
