#include "addresses.h"

#include <arpa/inet.h>

static int
is_same_host(const Address *a, const Address *b)
{
    if (a->any.sa_family != b->any.sa_family) {
        return 0;
    }
    return a->any.sa_family == AF_INET
               ? a->v4.sin_addr.s_addr == b->v4.sin_addr.s_addr
               : !memcmp(&a->v6.sin6_addr, &b->v6.sin6_addr, sizeof a->v6.sin6_addr);
}

static PyObject *
host_of(const Address *address)
{
    char text[INET6_ADDRSTRLEN];
    int family = address->any.sa_family;
    const void *bits = family == AF_INET ? (void *)&address->v4.sin_addr : &address->v6.sin6_addr;
    return inet_ntop(family, bits, text, sizeof text) ? PyUnicode_FromString(text)
                                                      : PyErr_SetFromErrno(PyExc_OSError);
}

PyObject *
convert_address(LastAddress *last, const Address *address)
{
    int is_v4 = address->any.sa_family == AF_INET;
    size_t size = is_v4 ? sizeof address->v4 : sizeof address->v6;
    if (last->tuple != NULL && !memcmp(&last->address, address, size)) {
        return Py_NewRef(last->tuple);
    }
    PyObject *host = last->tuple != NULL && is_same_host(&last->address, address)
                         ? Py_NewRef(PyTuple_GET_ITEM(last->tuple, 0))
                         : host_of(address);
    PyObject *tuple = is_v4 ? Py_BuildValue("Ni", host, ntohs(address->v4.sin_port))
                            : Py_BuildValue("NiII", host, ntohs(address->v6.sin6_port),
                                            ntohl(address->v6.sin6_flowinfo),
                                            address->v6.sin6_scope_id);
    if (tuple != NULL) {
        memcpy(&last->address, address, size);
        Py_XSETREF(last->tuple, Py_NewRef(tuple));
    }
    return tuple;
}
