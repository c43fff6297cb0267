from .connection cimport Connection
from .face cimport Face
from .pipeline cimport HandlerContext, Pipeline

cdef class PipelineFace(Face):
    cdef Connection _connection
    cdef Pipeline _pipeline
    cdef HandlerContext _head
    cdef public bint limits_backlog
    cpdef on_data(self, data)
