cimport cython

from .._bridge.parking_lot cimport ParkingLot
from .._bridge.waiter cimport checkpoint
from .tickets cimport Ticket, waking_thread

cdef bint _IS_INTERPRETED

cdef class Flag:
    cdef object _deferring  # Set once.
    cdef bint _is_set
    cdef ParkingLot _line  # Set once.

cdef class _FlagTicket(Ticket):
    cdef ParkingLot line  # Set once.
    cpdef give_up(self)

@cython.locals(flag=Flag)
cpdef new_flag(cls)
cpdef Py_ssize_t count_waiting(Flag flag) except -1
@cython.locals(ticket=_FlagTicket)
cdef _FlagTicket join_line(Flag flag)
cdef _check_sharing(Ticket ticket)
