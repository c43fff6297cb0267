#include "registry.h"

/* The start of CPython's socket object, which has no public header. Each is checked. */
typedef struct {
    PyObject_HEAD
    int fd;
} SocketHead;

typedef struct Registration {
    uint64_t tag;
    PyObject *sock; /* Owned; or NULL, if it cannot be checked. */
    int is_received;
} Registration;

/* Only a guess, unless the object is one that has been checked. */
static int
peek_descriptor(PyObject *sock)
{
    int has_head = Py_TYPE(sock)->tp_basicsize >= (Py_ssize_t)sizeof(SocketHead);
    return has_head ? __atomic_load_n(&((SocketHead *)sock)->fd, __ATOMIC_RELAXED) : -1;
}

static int
make_room(Registry *registry, int fd)
{
    if (fd < registry->capacity) {
        return 0;
    }
    size_t before = (size_t)registry->capacity;
    size_t capacity = Py_MIN((size_t)fd * 3 / 2 + 64, (size_t)INT_MAX);
    Registration *grown = PyMem_Realloc(registry->by_fd, capacity * sizeof(Registration));
    if (grown == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    memset(grown + before, 0, (capacity - before) * sizeof(Registration));
    registry->by_fd = grown;
    registry->capacity = (int)capacity;
    return 0;
}

int
note_registration(Registry *registry, uint64_t tag, PyObject *sock)
{
    int fd = TAG_FD(tag);
    if (fd < 0 || (!TAG_INTEREST(tag) && fd >= registry->capacity)) {
        return 0;
    }
    if (make_room(registry, fd) < 0) {
        return -1;
    }
    registry->by_fd[fd].tag = TAG_INTEREST(tag) ? tag : 0;
    registry->by_fd[fd].is_received = 0;
    int is_checkable = TAG_INTEREST(tag) && peek_descriptor(sock) == fd;
    Py_XSETREF(registry->by_fd[fd].sock, is_checkable ? Py_NewRef(sock) : NULL);
    return 0;
}

void
note_received(Registry *registry, int fd, int is_received)
{
    if (fd >= 0 && fd < registry->capacity) {
        registry->by_fd[fd].is_received = is_received;
    }
}

void
clear_registry(Registry *registry)
{
    while (registry->capacity) {
        registry->capacity--;
        Py_CLEAR(registry->by_fd[registry->capacity].sock);
    }
    PyMem_Free(registry->by_fd);
    registry->by_fd = NULL;
}

int
descriptor_of(const Registry *registry, PyObject *sock, int *fd)
{
    *fd = peek_descriptor(sock);
    if (*fd >= 0 && *fd < registry->capacity && registry->by_fd[*fd].sock == sock) {
        return 0;
    }
    PyObject *number = PyObject_CallMethod(sock, "fileno", NULL);
    *fd = number ? (int)PyLong_AsLong(number) : -1;
    Py_XDECREF(number);
    return PyErr_Occurred() ? -1 : 0;
}

int
is_stale(const Registry *registry, uint64_t tag)
{
    int fd = TAG_FD(tag);
    return fd >= 0 && (fd >= registry->capacity || registry->by_fd[fd].tag != tag);
}

int
is_received(const Registry *registry, uint64_t tag)
{
    return TAG_FD(tag) >= 0 && registry->by_fd[TAG_FD(tag)].is_received;
}

int
is_closed(const Registry *registry, uint64_t tag)
{
    PyObject *sock = registry->by_fd[TAG_FD(tag)].sock;
    return sock != NULL && peek_descriptor(sock) != TAG_FD(tag);
}
