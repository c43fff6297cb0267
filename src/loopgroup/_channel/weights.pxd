cimport cython

cpdef snapshot(message)
@cython.locals(size=Py_ssize_t, parts=list)
cpdef Py_ssize_t size_of(message, Py_ssize_t fallback) except -1
