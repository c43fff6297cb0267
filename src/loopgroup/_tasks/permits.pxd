cimport cython

from .._bridge.parking_lot cimport ParkingLot
from .checkpoints cimport ShieldedYield
from .tickets cimport Ticket, waking_thread
from .tree cimport LoopTasks, Node, node_of, running_tasks

cdef object current_task

cdef class _PermitTicket
cdef class _YieldWithPermit

@cython.final
cdef class Permits:
    cdef cython.pymutex _mutex
    cdef bint _yields
    cdef object _already_held, _deferring  # Set once.
    cdef long long _least_taken, _total, _taken
    cdef object _limit  # Holding _mutex.
    cdef ParkingLot _line  # Set once.
    cdef dict _claims  # Set once.
    @cython.locals(size=cython.longlong)
    cpdef resize(self, total)
    @cython.locals(tasks=LoopTasks, node=Node, taken=_YieldWithPermit)
    cpdef take(self, borrower)
    @cython.locals(claims=dict)
    cpdef bint try_take(self, borrower) except -1
    cpdef bint give_back(self, borrower) except -1
    @cython.locals(tasks=LoopTasks)
    cdef _resolve(self, borrower)
    cdef bint _is_free(self) except -1
    @cython.locals(ticket=_PermitTicket, is_last=bint, thread=cython.ulong)
    cdef bint _serve(self, int returned, bint is_bounded) except -1
    @cython.locals(was_granted=bint)
    cdef int _revoke(self, _PermitTicket ticket) except -1
    @cython.locals(ticket=_PermitTicket)
    cdef _PermitTicket _join_line(self, borrower)

cdef class _PermitTicket(Ticket):
    cdef Permits permits  # Set once.
    cdef object borrower  # Set once.
    cdef bint is_granted
    @cython.locals(returned=int)
    cpdef give_up(self)
    @cython.locals(claims=dict)
    cdef drop_claim(self)

cdef class _YieldWithPermit(ShieldedYield):
    cdef Permits permits  # Set once.
    cdef object borrower  # Set once.
    cdef undo(self)

cpdef _serve(Permits permits, int returned, bint is_bounded)
@cython.locals(ticket=_PermitTicket)
cdef bint _is_held(claim) except -1
