cdef extern from *:
    # A bool in one byte, since an idle connection has dozens.
    ctypedef bint flag "signed char"

cdef class Receiver:
    cpdef on_data(self, data)
    cpdef Py_ssize_t waiting_bytes(self) except -1
    cpdef on_closed(self, error)
