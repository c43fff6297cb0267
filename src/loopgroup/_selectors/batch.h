/* A turn's sends, from Python's objects and back to them. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "calls.h"
#include "registry.h"

typedef struct {
    Py_ssize_t size;
    Py_ssize_t parts;
    Py_buffer *views;
    Py_buffer only; /* Spares a lone buffer an allocation. */
    struct msghdr message;
} Payload;

typedef struct {
    Py_ssize_t count;
    Call *sends;
    Payload *payloads;
    Call only_send; /* These two spare a lone send its allocations. */
    Payload only_payload;
} Batch;

/* `sends` is as in contract.py. If this succeeds, finish_batch() must follow. */
int prepare_batch(Batch *batch, PyObject *sends, const Registry *registry);
/* Needs no GIL. True if the kernel took everything. */
int send_batch(Batch *batch, Caller *caller);
int finish_batch(Batch *batch, PyObject *sends);

/* The same for a batch of one, which gives its result as a new reference. */
int prepare_one(Batch *batch, PyObject *sock, PyObject *payload, const Registry *registry);
PyObject *finish_one(Batch *batch);

/* Steals item, which may be NULL after a failed allocation. */
static inline int
append_new(PyObject *list, PyObject *item)
{
    int status = item ? PyList_Append(list, item) : -1;
    Py_XDECREF(item);
    return status;
}
