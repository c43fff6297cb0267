#include "datagrams.h"
#include "addresses.h"

#include <arpa/inet.h>
#include <errno.h>
#include <string.h>
#include <sys/socket.h>

enum { MOST = 64, LARGEST = 65536 };

typedef struct {
    struct mmsghdr headers[MOST];
    struct iovec payloads[MOST];
    Address addresses[MOST];
} Messages;

static void
describe(Messages *messages, int i, void *payload, size_t size, socklen_t address_size)
{
    messages->payloads[i] = (struct iovec){payload, size};
    messages->headers[i].msg_hdr = (struct msghdr){
        .msg_name = address_size ? &messages->addresses[i] : NULL,
        .msg_namelen = address_size,
        .msg_iov = &messages->payloads[i],
        .msg_iovlen = 1,
    };
}

/* A converter for "O&". A closed socket fails as it would in any call of its own. */
static int
to_descriptor(PyObject *sock, int *fd)
{
    PyObject *number = PyObject_CallMethod(sock, "fileno", NULL);
    *fd = number ? (int)PyLong_AsLong(number) : -1;
    Py_XDECREF(number);
    return !PyErr_Occurred();
}

/* ---- Receiving ---- */

PyObject *
receive_datagrams(PyObject *args, char *arena, size_t arena_size)
{
    int fd;
    Py_ssize_t most;
    if (!PyArg_ParseTuple(args, "O&n", to_descriptor, &fd, &most)) {
        return NULL;
    }
    Messages messages;
    int count = (int)Py_MIN(Py_MIN(Py_MAX(most, 0), MOST), (Py_ssize_t)(arena_size / LARGEST));
    for (int i = 0; i < count; i++) {
        describe(&messages, i, arena + i * LARGEST, LARGEST, sizeof(Address));
    }
    Py_BEGIN_ALLOW_THREADS
    count = recvmmsg(fd, messages.headers, (unsigned)count, MSG_DONTWAIT, NULL);
    Py_END_ALLOW_THREADS
    if (count < 0 && errno != EAGAIN && errno != EINTR) {
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    PyObject *datagrams = PyList_New(Py_MAX(count, 0));
    LastAddress last = {0};
    for (int i = 0; datagrams != NULL && i < count; i++) {
        PyObject *from = convert_address(&last, &messages.addresses[i]);
        Py_ssize_t size = messages.headers[i].msg_len;
        PyObject *one = Py_BuildValue("y#N", arena + i * LARGEST, size, from);
        if (one == NULL) {
            Py_CLEAR(datagrams);
        }
        else {
            PyList_SET_ITEM(datagrams, i, one);
        }
    }
    Py_XDECREF(last.tuple);
    return datagrams;
}

/* ---- Sending ---- */

/* The tuple's item as a number up to `largest`, or 0 if it is missing, or else -1. */
static long
number_at(PyObject *tuple, Py_ssize_t index, long largest)
{
    if (index >= PyTuple_GET_SIZE(tuple)) {
        return 0;
    }
    int overflow;
    PyObject *item = PyTuple_GET_ITEM(tuple, index);
    long number = PyLong_CheckExact(item) ? PyLong_AsLongAndOverflow(item, &overflow) : -1;
    return number >= 0 && number <= largest ? number : -1;
}

/* The size of a plainly numeric address, or 0 for any other, which is left to sendto(). */
static socklen_t
parse_address(PyObject *given, int family, Address *address)
{
    Py_ssize_t parts = PyTuple_Check(given) ? PyTuple_GET_SIZE(given) : 0;
    if (parts < 2 || parts > (family == AF_INET ? 2 : 4)) {
        return 0;
    }
    PyObject *name = PyTuple_GET_ITEM(given, 0);
    if (!PyUnicode_CheckExact(name) || !PyUnicode_IS_COMPACT_ASCII(name)) {
        return 0;
    }
    const char *host = PyUnicode_DATA(name);
    long port = number_at(given, 1, 0xffff), flow = number_at(given, 2, 0xfffff);
    long scope = number_at(given, 3, INT_MAX);
    if (port < 0 || flow < 0 || scope < 0 || strlen(host) != (size_t)PyUnicode_GET_LENGTH(name)) {
        return 0;
    }
    if (family == AF_INET) {
        address->v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port)};
        return inet_pton(AF_INET, host, &address->v4.sin_addr) == 1 ? sizeof address->v4 : 0;
    }
    address->v6 = (struct sockaddr_in6){
        .sin6_family = AF_INET6,
        .sin6_port = htons(port),
        .sin6_flowinfo = htonl(flow),
        .sin6_scope_id = scope,
    };
    return inet_pton(AF_INET6, host, &address->v6.sin6_addr) == 1 ? sizeof address->v6 : 0;
}

PyObject *
send_datagrams(PyObject *Py_UNUSED(selector), PyObject *args)
{
    int fd, family;
    PyObject *datagrams; /* A tuple, so it keeps every payload alive while the GIL is released. */
    if (!PyArg_ParseTuple(args, "O&iO!", to_descriptor, &fd, &family, &PyTuple_Type, &datagrams)) {
        return NULL;
    }
    Messages messages;
    int count = 0;
    for (; count < Py_MIN(PyTuple_GET_SIZE(datagrams), MOST); count++) {
        PyObject *pair = PyTuple_GET_ITEM(datagrams, count);
        if (!PyTuple_Check(pair) || PyTuple_GET_SIZE(pair) != 2 ||
            !PyBytes_Check(PyTuple_GET_ITEM(pair, 0))) {
            break;
        }
        PyObject *payload = PyTuple_GET_ITEM(pair, 0), *to = PyTuple_GET_ITEM(pair, 1);
        socklen_t size = parse_address(to, family, &messages.addresses[count]);
        if (size == 0 && to != Py_None) {
            break;
        }
        describe(&messages, count, PyBytes_AS_STRING(payload), PyBytes_GET_SIZE(payload), size);
    }
    if (count > 0) {
        Py_BEGIN_ALLOW_THREADS
        count = sendmmsg(fd, messages.headers, (unsigned)count, MSG_DONTWAIT | MSG_NOSIGNAL);
        Py_END_ALLOW_THREADS
    }
    return count < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(count);
}
