cdef class Face:
    cpdef on_data(self, data)
