#include "batch.h"

enum { MAX_PARTS = 64 };

typedef struct Payload {
    Py_ssize_t size;
    Py_ssize_t parts;
    Py_buffer *views;
    Py_buffer only; /* Spares a lone buffer an allocation. */
    struct msghdr message;
} Payload;

static void
release_batch(Batch *batch)
{
    for (Py_ssize_t index = 0; index < batch->count; index++) {
        Payload *one = &batch->payloads[index];
        for (Py_ssize_t i = 0; i < one->parts; i++) {
            PyBuffer_Release(&one->views[i]);
        }
        if (one->views != &one->only) {
            PyMem_Free(one->views);
            PyMem_Free(one->message.msg_iov);
        }
    }
    PyMem_Free(batch->payloads);
    PyMem_Free(batch->sends);
}

/* `given` is a buffer or a list of them. Even if this fails, release_batch() can release `one`. */
static int
hold_payload(Payload *one, Call *send, PyObject *given)
{
    int is_list = PyList_Check(given);
    size_t wanted = is_list ? (size_t)Py_MIN(PyList_GET_SIZE(given), MAX_PARTS) : 1;
    one->size = one->parts = 0;
    one->views = &one->only;
    send->message = NULL;
    if (is_list) {
        send->message = &one->message;
        one->views = PyMem_New(Py_buffer, wanted);
        one->message = (struct msghdr){.msg_iov = PyMem_New(struct iovec, wanted)};
        if (one->views == NULL || one->message.msg_iov == NULL) {
            PyErr_NoMemory();
            return -1;
        }
    }
    for (; (size_t)one->parts < wanted; one->parts++) {
        Py_buffer *view = &one->views[one->parts];
        PyObject *part = is_list ? PyList_GetItem(given, one->parts) : given;
        if (part == NULL || PyObject_GetBuffer(part, view, PyBUF_SIMPLE) < 0) {
            return -1;
        }
        one->size += view->len;
        send->buffer = view->buf;
        send->size = (size_t)view->len;
        if (is_list) {
            one->message.msg_iov[one->message.msg_iovlen++] = (struct iovec){view->buf, send->size};
        }
    }
    return 0;
}

int
prepare_batch(Batch *batch, PyObject *const *args, PyObject *fileno_name)
{
    if (!PyList_Check(args[0]) || !PyList_Check(args[1]) || !PyList_Check(args[2])) {
        PyErr_SetString(PyExc_TypeError, "socks, payloads and sent must be lists");
        return -1;
    }
    Py_ssize_t wanted = PyList_GET_SIZE(args[0]);
    batch->count = 0;
    batch->sends = wanted ? PyMem_New(Call, (size_t)wanted) : NULL;
    batch->payloads = wanted ? PyMem_New(Payload, (size_t)wanted) : NULL;
    if (wanted && (batch->sends == NULL || batch->payloads == NULL)) {
        release_batch(batch);
        PyErr_NoMemory();
        return -1;
    }
    while (batch->count < wanted) {
        Call *send = &batch->sends[batch->count];
        /* Ask the socket every time. If it was closed behind our back it answers -1,
         * while a remembered number might by now be someone else's connection. */
        PyObject *sock = PyList_GetItem(args[0], batch->count);
        PyObject *fd = sock ? PyObject_CallMethodNoArgs(sock, fileno_name) : NULL;
        send->fd = fd ? (int)PyLong_AsLong(fd) : -1;
        Py_XDECREF(fd);
        PyObject *given = PyErr_Occurred() ? NULL : PyList_GetItem(args[1], batch->count);
        if (given == NULL || hold_payload(&batch->payloads[batch->count++], send, given) < 0) {
            release_batch(batch);
            return -1;
        }
    }
    return 0;
}

int
send_batch(Batch *batch, Caller *caller)
{
    int complete = 1;
    send_all(caller, batch->sends, (size_t)batch->count);
    for (Py_ssize_t i = 0; i < batch->count; i++) {
        complete &= batch->sends[i].result == batch->payloads[i].size;
    }
    return complete;
}

int
finish_batch(Batch *batch, PyObject *sent)
{
    int status = 0;
    for (Py_ssize_t i = 0; i < batch->count && status == 0; i++) {
        const Call *one = &batch->sends[i];
        status = append_new(sent, PyLong_FromSsize_t(is_try_again(one) ? 0 : one->result));
    }
    release_batch(batch);
    return status;
}
