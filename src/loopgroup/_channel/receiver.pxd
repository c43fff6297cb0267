cdef class Receiver:
    cpdef on_data(self, data)
