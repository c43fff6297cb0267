cimport cython

from .client cimport Site
from .registry cimport Registry

@cython.final
cdef class Placement:
    cdef object _sites, _choose, _fail, _lock, _shortages  # Set once.
    cdef public object standby  # Set once.
    cdef Registry _registry  # Set once.
    cdef dict _arriving  # Set once.
    @cython.locals(site=Site)
    cpdef admit(self, sock, addresses)
    cdef _unless_blocked(self, chosen)
    cdef _place(self, arrival, instead_of)
