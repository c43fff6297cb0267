cimport cython

from .core cimport Core
from .mailbox cimport Mailbox
from .weights cimport size_of, snapshot
from .writer cimport Writer

cdef Py_ssize_t _LOOP_ALLOWANCE

@cython.locals(core=Core, mailbox=Mailbox, writer=Writer, count=Py_ssize_t, mailboxes=list)
cpdef tuple broadcast(tuple members, message, Core exclude, Py_ssize_t max_backlog)
@cython.locals(mailbox=Mailbox)
cpdef _run_next(list mailboxes)
