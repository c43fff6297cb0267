#include "batch.h"

enum { MAX_PARTS = 64 };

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
    if (batch->sends != &batch->only_send) {
        PyMem_Free(batch->payloads);
        PyMem_Free(batch->sends);
    }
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

/* If this fails, the batch is released. */
static int
add_send(Batch *batch, PyObject *sock, PyObject *payload, const Registry *registry)
{
    Call *send = &batch->sends[batch->count];
    if (sock == NULL || payload == NULL || descriptor_of(registry, sock, &send->fd) < 0 ||
        hold_payload(&batch->payloads[batch->count++], send, payload) < 0) {
        release_batch(batch);
        return -1;
    }
    return 0;
}

static PyObject *
result_of(const Call *send)
{
    return PyLong_FromSsize_t(is_try_again(send) ? 0 : send->result);
}

int
prepare_one(Batch *batch, PyObject *sock, PyObject *payload, const Registry *registry)
{
    batch->count = 0;
    batch->sends = &batch->only_send;
    batch->payloads = &batch->only_payload;
    return add_send(batch, sock, payload, registry);
}

PyObject *
finish_one(Batch *batch)
{
    release_batch(batch);
    return result_of(&batch->only_send);
}

int
prepare_batch(Batch *batch, PyObject *sends, const Registry *registry)
{
    if (!PyList_Check(sends)) {
        PyErr_SetString(PyExc_TypeError, "sends must be a list");
        return -1;
    }
    Py_ssize_t wanted = PyList_GET_SIZE(sends) / 2;
    batch->count = 0;
    batch->sends = wanted > 1 ? PyMem_New(Call, (size_t)wanted) : &batch->only_send;
    batch->payloads = wanted > 1 ? PyMem_New(Payload, (size_t)wanted) : &batch->only_payload;
    if (batch->sends == NULL || batch->payloads == NULL) {
        release_batch(batch);
        PyErr_NoMemory();
        return -1;
    }
    while (batch->count < wanted) {
        PyObject *sock = PyList_GetItem(sends, 2 * batch->count);
        if (add_send(batch, sock, PyList_GetItem(sends, 2 * batch->count + 1), registry) < 0) {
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
finish_batch(Batch *batch, PyObject *sends)
{
    int status = 0;
    for (Py_ssize_t i = 0; i < batch->count && status == 0; i++) {
        PyObject *result = result_of(&batch->sends[i]);
        status = result ? PyList_SetItem(sends, 2 * i + 1, result) : -1;
    }
    release_batch(batch);
    return status;
}
