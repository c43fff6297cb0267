cimport cython

from .connection cimport Connection
from .tls cimport Tls
from .writer cimport Writer

@cython.locals(writer=Writer, tls=Tls)
cpdef close(Connection connection, double stall_limit)
