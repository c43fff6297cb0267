cimport cython

from .context cimport Chain, HandlerContext

@cython.locals(contexts=list)
cdef list _admit(pipeline, Chain chain, method, tuple handlers, name, HandlerContext replaces)
