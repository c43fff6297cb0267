/* IP addresses, as the socket module gives them. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <netinet/in.h>

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} Address;

/* The last address that was converted. The next often has the same host, or is the same, and
 * then shares its objects: that saves their making, and an idle connection their memory. */
typedef struct {
    Address address;
    PyObject *tuple; /* Owned; or NULL, at first. */
} LastAddress;

/* A new reference. */
PyObject *convert_address(LastAddress *last, const Address *address);
