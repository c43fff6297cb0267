from .connection cimport Connection
from .face cimport Face
from .inbox cimport Inbox
from .pipeline cimport HandlerContext, Pipeline

cdef class PipelineFace(Face):
    cdef Connection _connection
    cdef Pipeline _pipeline
    cdef HandlerContext _head
    cdef Inbox _inbox
    cdef public bint limits_backlog
    cpdef on_data(self, data)
