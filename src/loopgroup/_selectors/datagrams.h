/* recvmmsg and sendmmsg for IP sockets. contract.py says what each returns. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

PyObject *receive_datagrams(PyObject *args, char *arena, size_t arena_size);
PyObject *send_datagrams(PyObject *unused, PyObject *args);
