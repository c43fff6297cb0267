/* A turn's sends, from Python's objects and back to them. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "calls.h"

typedef struct {
    Py_ssize_t count;
    Call *sends;
    struct Payload *payloads;
} Batch;

/* args is (socks, payloads, sent). If this succeeds, finish_batch() must follow. */
int prepare_batch(Batch *batch, PyObject *const *args, PyObject *fileno_name);
/* Needs no GIL. True if the kernel took everything. */
int send_batch(Batch *batch, Caller *caller);
int finish_batch(Batch *batch, PyObject *sent);

/* Steals item, which may be NULL after a failed allocation. */
static inline int
append_new(PyObject *list, PyObject *item)
{
    int status = item ? PyList_Append(list, item) : -1;
    Py_XDECREF(item);
    return status;
}
