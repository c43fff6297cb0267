cimport cython

cdef dict _claims
cdef object _family_of, _type_of, _STOCK_ACCEPT, _NONBLOCK, _IP

@cython.locals(taken=tuple)
cpdef tuple accept(listener, selector)
cpdef claim(sock)
cpdef release(fd, sock)
