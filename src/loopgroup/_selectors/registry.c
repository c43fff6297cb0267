#include "registry.h"

/* The start of CPython's socket object, which has no public header. Each is checked. */
typedef struct {
    PyObject_HEAD
    int fd;
} SocketHead;

typedef struct Registration {
    uint64_t tag;
    PyObject *sock; /* Owned; or NULL, if it is not read here or cannot be checked. */
} Registration;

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
    int is_checkable = sock != NULL &&
                       Py_TYPE(sock)->tp_basicsize >= (Py_ssize_t)sizeof(SocketHead) &&
                       ((SocketHead *)sock)->fd == fd;
    registry->by_fd[fd].tag = TAG_INTEREST(tag) ? tag : 0;
    Py_XSETREF(registry->by_fd[fd].sock, is_checkable ? Py_NewRef(sock) : NULL);
    return 0;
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
is_stale(const Registry *registry, uint64_t tag)
{
    int fd = TAG_FD(tag);
    return fd >= 0 && (fd >= registry->capacity || registry->by_fd[fd].tag != tag);
}

int
is_closed(const Registry *registry, uint64_t tag)
{
    SocketHead *sock = (SocketHead *)registry->by_fd[TAG_FD(tag)].sock;
    return sock != NULL && __atomic_load_n(&sock->fd, __ATOMIC_RELAXED) != TAG_FD(tag);
}
