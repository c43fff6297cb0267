/* The native selector: a turn's sends, its wait and its reads, with the GIL released
 * once. It makes system calls and moves bytes; every decision is taken in Python.
 *
 * An Epoll belongs to one thread, except for wake(), which reads only wake_fd. The module
 * has no mutable state, so it needs no GIL.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include <errno.h>
#include <math.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

enum { READ = 1, WRITE = 2, RECEIVE = 4 }; /* As in contract.py. */
enum { STALE = -1 };                       /* So is this. */
enum { MAX_EVENTS = 256, MAX_PARTS = 64 };
/* Reads land on cache-line boundaries: on AMD processors the kernel's copy can be several
 * times slower to an address that is a few bytes past one, as malloc's are. */
enum { LINE = 64 };
#define WHOLE_LINES(size) (((size) + LINE - 1) / LINE * LINE)

/* An event's user data: a serial number for its registration, its interest, its descriptor. */
#define TAG(fd, interest, serial) \
    ((uint64_t)(serial) << 35 | (uint64_t)(interest) << 32 | (uint32_t)(fd))
#define TAG_FD(tag) ((int)(uint32_t)(tag))
#define TAG_INTEREST(tag) ((int)((tag) >> 32) & 7)
#define NOTHING_READ PY_SSIZE_T_MIN

/* The start of CPython's socket object, which has no public header. Epoll_watch checks it. */
typedef struct {
    PyObject_HEAD
    int fd;
} SocketHead;

/* epoll keeps a closed descriptor for as long as a duplicate lives, under a number that may by
 * now be someone else's. So an event counts only if its tag is the latest for that number, and
 * the number is read from only while its socket object still has it. */
typedef struct {
    uint64_t tag;
    PyObject *sock; /* Owned; or NULL, if it is not read here or cannot be checked. */
} Registration;

typedef struct {
    PyObject_HEAD
    int epoll_fd;
    int wake_fd;
    int coarse_timeouts; /* The kernel, or a sandbox, refuses epoll_pwait2. */
    double waited;
    char interrupted;
    Py_ssize_t read_limit;
    Py_ssize_t arena_size;
    char *arena; /* A turn's reads, end to end: bytes objects cannot be made without the GIL. */
    PyObject *fileno_name;
    Registration *registrations; /* By descriptor. */
    int capacity;
    uint32_t serial;
    struct epoll_event events[MAX_EVENTS];
    Py_ssize_t received[MAX_EVENTS]; /* A count, a negated errno, or NOTHING_READ. */
} Epoll;

typedef struct {
    int fd;
    Py_ssize_t result;
    Py_ssize_t size;
    Py_ssize_t parts;
    Py_buffer *buffers;
    Py_buffer only; /* Spares a lone buffer an allocation. */
} Send;

typedef struct {
    Py_ssize_t count;
    Send *sends;
} Batch;

/* ---- Without the GIL ---- */

static double
monotonic(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static ssize_t
send_one(const Send *one)
{
    int flags = MSG_DONTWAIT | MSG_NOSIGNAL;
    if (one->parts == 1) {
        return send(one->fd, one->buffers->buf, (size_t)one->size, flags);
    }
    struct iovec vector[MAX_PARTS];
    for (Py_ssize_t i = 0; i < one->parts; i++) {
        vector[i] = (struct iovec){one->buffers[i].buf, (size_t)one->buffers[i].len};
    }
    struct msghdr message = {.msg_iov = vector, .msg_iovlen = (size_t)one->parts};
    return sendmsg(one->fd, &message, flags);
}

/* True if the kernel took everything. */
static int
send_all(Batch *batch)
{
    int complete = 1;
    for (Send *one = batch->sends; one < batch->sends + batch->count; one++) {
        ssize_t sent = send_one(one);
        one->result = sent >= 0 ? sent : (errno == EAGAIN || errno == EINTR) ? 0 : -errno;
        complete &= one->result == one->size;
    }
    return complete;
}

/* Timeouts round up: waking early would make the loop spin until its timer is due. */
static int
wait_for_events(Epoll *self, double timeout)
{
    if (timeout <= 0) {
        return epoll_wait(self->epoll_fd, self->events, MAX_EVENTS, timeout < 0 ? -1 : 0);
    }
#if defined(SYS_epoll_pwait2) && defined(__LP64__)
    if (!self->coarse_timeouts) {
        long long nanoseconds = (long long)ceil(timeout * 1e9);
        struct timespec span = {nanoseconds / 1000000000, nanoseconds % 1000000000};
        long count =
            syscall(SYS_epoll_pwait2, self->epoll_fd, self->events, MAX_EVENTS, &span, NULL, 0);
        if (count >= 0 || (errno != ENOSYS && errno != EPERM)) {
            return (int)count;
        }
        self->coarse_timeouts = 1;
    }
#endif
    return epoll_wait(self->epoll_fd, self->events, MAX_EVENTS, (int)ceil(timeout * 1e3));
}

static int
readiness(const struct epoll_event *event)
{
    int mask = 0;
    if (event->events & (EPOLLIN | EPOLLERR | EPOLLHUP)) {
        mask |= READ;
    }
    if (event->events & (EPOLLOUT | EPOLLERR | EPOLLHUP)) {
        mask |= WRITE;
    }
    return mask & TAG_INTEREST(event->data.u64);
}

static int
is_stale(const Epoll *self, uint64_t tag)
{
    int fd = TAG_FD(tag);
    return fd >= 0 && (fd >= self->capacity || self->registrations[fd].tag != tag);
}

static void
receive_all(Epoll *self, int count)
{
    Py_ssize_t used = 0;
    for (int i = 0; i < count; i++) {
        uint64_t tag = self->events[i].data.u64;
        self->received[i] = NOTHING_READ;
        if (!(TAG_INTEREST(tag) & RECEIVE) || !(readiness(&self->events[i]) & READ) ||
            is_stale(self, tag)) {
            continue;
        }
        SocketHead *sock = (SocketHead *)self->registrations[TAG_FD(tag)].sock;
        if (sock != NULL && __atomic_load_n(&sock->fd, __ATOMIC_RELAXED) != TAG_FD(tag)) {
            self->received[i] = -EBADF;
            continue;
        }
        /* Equal shares of what is left, so the last socket is never crowded out. */
        Py_ssize_t share = (self->arena_size - used) / (count - i) / LINE * LINE;
        share = Py_MIN(share, self->read_limit);
        ssize_t got = recv(TAG_FD(tag), self->arena + used, (size_t)share, MSG_DONTWAIT);
        if (got >= 0) {
            self->received[i] = got;
            used += WHOLE_LINES(got);
        }
        else if (errno != EAGAIN && errno != EINTR) {
            self->received[i] = -errno;
        }
    }
}

/* ---- Between Python objects and the above ---- */

static void
release_batch(Batch *batch)
{
    for (Send *one = batch->sends; one < batch->sends + batch->count; one++) {
        for (Py_ssize_t i = 0; i < one->parts; i++) {
            PyBuffer_Release(&one->buffers[i]);
        }
        if (one->buffers != &one->only) {
            PyMem_Free(one->buffers);
        }
    }
    PyMem_Free(batch->sends);
}

/* Whether or not this fails, release_batch() can release `one`. */
static int
hold_payload(Send *one, PyObject *payload)
{
    int is_list = PyList_Check(payload);
    Py_ssize_t wanted = is_list ? Py_MIN(PyList_GET_SIZE(payload), MAX_PARTS) : 1;
    one->size = one->parts = 0;
    one->buffers = wanted > 1 ? PyMem_New(Py_buffer, (size_t)wanted) : &one->only;
    if (one->buffers == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    for (; one->parts < wanted; one->parts++) {
        PyObject *part = is_list ? PyList_GetItem(payload, one->parts) : payload;
        if (part == NULL || PyObject_GetBuffer(part, &one->buffers[one->parts], PyBUF_SIMPLE) < 0) {
            return -1;
        }
        one->size += one->buffers[one->parts].len;
    }
    return 0;
}

/* args is (socks, payloads, sent). */
static int
prepare_batch(Epoll *self, PyObject *const *args, Batch *batch)
{
    if (!PyList_Check(args[0]) || !PyList_Check(args[1]) || !PyList_Check(args[2])) {
        PyErr_SetString(PyExc_TypeError, "socks, payloads and sent must be lists");
        return -1;
    }
    Py_ssize_t wanted = PyList_GET_SIZE(args[0]);
    batch->count = 0;
    batch->sends = wanted ? PyMem_New(Send, (size_t)wanted) : NULL;
    if (wanted && batch->sends == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    for (; batch->count < wanted; batch->count++) {
        Send *one = &batch->sends[batch->count];
        /* Ask the socket every time. If it was closed behind our back it answers -1,
         * while a remembered number might by now be someone else's connection. */
        PyObject *sock = PyList_GetItem(args[0], batch->count);
        PyObject *fd = sock ? PyObject_CallMethodNoArgs(sock, self->fileno_name) : NULL;
        one->fd = fd ? (int)PyLong_AsLong(fd) : -1;
        Py_XDECREF(fd);
        PyObject *payload = PyErr_Occurred() ? NULL : PyList_GetItem(args[1], batch->count);
        if (payload == NULL || hold_payload(one, payload) < 0) {
            batch->count += payload != NULL;
            release_batch(batch);
            return -1;
        }
    }
    return 0;
}

/* Steals item, which may be NULL after a failed allocation. */
static int
append_new(PyObject *list, PyObject *item)
{
    int status = item ? PyList_Append(list, item) : -1;
    Py_XDECREF(item);
    return status;
}

static int
finish_batch(Batch *batch, PyObject *sent)
{
    int status = 0;
    for (Py_ssize_t i = 0; i < batch->count && status == 0; i++) {
        status = append_new(sent, PyLong_FromSsize_t(batch->sends[i].result));
    }
    release_batch(batch);
    return status;
}

static PyObject *
list_events(Epoll *self, int count)
{
    PyObject *found = PyList_New(0);
    const char *next = self->arena;
    for (int i = 0; found != NULL && i < count; i++) {
        uint64_t tag = self->events[i].data.u64;
        Py_ssize_t got = self->received[i];
        int mask = readiness(&self->events[i]) & (TAG_INTEREST(tag) & RECEIVE ? WRITE : ~0);
        int failed = 0;
        if (is_stale(self, tag)) {
            tag = TAG(STALE, 0, 0);
            mask = READ;
        }
        if (got != NOTHING_READ) {
            failed = append_new(found, PyLong_FromLong(TAG_FD(tag))) < 0 ||
                     append_new(found, got < 0 ? PyLong_FromSsize_t(got)
                                               : PyBytes_FromStringAndSize(next, got)) < 0;
            next += WHOLE_LINES(Py_MAX(got, 0));
        }
        if (mask && !failed) {
            failed = append_new(found, PyLong_FromLong(TAG_FD(tag))) < 0 ||
                     append_new(found, PyLong_FromLong(mask)) < 0;
        }
        if (failed) {
            Py_CLEAR(found);
        }
    }
    return found;
}

static int
check_count(Py_ssize_t given, Py_ssize_t wanted)
{
    if (given != wanted) {
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", wanted, given);
        return -1;
    }
    return 0;
}

/* ---- The type ---- */

static PyObject *
Epoll_send(PyObject *object, PyObject *const *args, Py_ssize_t nargs)
{
    Batch batch;
    if (check_count(nargs, 3) < 0 || prepare_batch((Epoll *)object, args, &batch) < 0) {
        return NULL;
    }
    Py_BEGIN_ALLOW_THREADS
    send_all(&batch);
    Py_END_ALLOW_THREADS
    return finish_batch(&batch, args[2]) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *
Epoll_exchange(PyObject *object, PyObject *const *args, Py_ssize_t nargs)
{
    Epoll *self = (Epoll *)object;
    Batch batch;
    if (check_count(nargs, 4) < 0) {
        return NULL;
    }
    double timeout = args[3] == Py_None ? -1 : PyFloat_AsDouble(args[3]);
    if (PyErr_Occurred() || prepare_batch(self, args, &batch) < 0) {
        return NULL;
    }
    timeout = fmin(timeout, 86400); /* Keeps the conversions to integers in range. */

    int count, error;
    Py_BEGIN_ALLOW_THREADS
    if (!send_all(&batch)) {
        timeout = 0;
    }
    double started = timeout == 0 ? 0 : monotonic();
    count = wait_for_events(self, timeout);
    error = errno;
    self->interrupted = count < 0 && error == EINTR;
    self->waited = timeout == 0 ? 0 : monotonic() - started;
    receive_all(self, count);
    Py_END_ALLOW_THREADS

    /* Sends are reported even if the wait failed, or they would be made twice. */
    if (finish_batch(&batch, args[2]) < 0) {
        return NULL;
    }
    if (count < 0 && error != EINTR) {
        errno = error;
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    return list_events(self, count);
}

static int
make_room(Epoll *self, int fd)
{
    if (fd < self->capacity) {
        return 0;
    }
    size_t capacity = Py_MIN((size_t)fd * 3 / 2 + 64, (size_t)INT_MAX);
    Registration *grown = PyMem_Realloc(self->registrations, capacity * sizeof(Registration));
    if (grown == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    memset(grown + self->capacity, 0, (capacity - (size_t)self->capacity) * sizeof(Registration));
    self->registrations = grown;
    self->capacity = (int)capacity;
    return 0;
}

static PyObject *
Epoll_watch(PyObject *object, PyObject *args)
{
    Epoll *self = (Epoll *)object;
    int fd, before, interest;
    PyObject *sock;
    if (!PyArg_ParseTuple(args, "iiiO", &fd, &before, &interest, &sock)) {
        return NULL;
    }
    struct epoll_event event = {
        .events = (interest & READ ? EPOLLIN : 0) | (interest & WRITE ? EPOLLOUT : 0),
        .data.u64 = TAG(fd, interest, ++self->serial),
    };
    int operation = !before ? EPOLL_CTL_ADD : interest ? EPOLL_CTL_MOD : EPOLL_CTL_DEL;
    /* Removal fails only if the descriptor was closed. If it lives on, is_stale() will tell. */
    if (epoll_ctl(self->epoll_fd, operation, fd, &event) < 0 && interest) {
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    if (fd < 0 || (!interest && fd >= self->capacity)) {
        Py_RETURN_NONE;
    }
    if (make_room(self, fd) < 0) {
        return NULL;
    }
    int is_checkable = interest & RECEIVE &&
                       Py_TYPE(sock)->tp_basicsize >= (Py_ssize_t)sizeof(SocketHead) &&
                       ((SocketHead *)sock)->fd == fd;
    self->registrations[fd].tag = interest ? event.data.u64 : 0;
    Py_XSETREF(self->registrations[fd].sock, is_checkable ? Py_NewRef(sock) : NULL);
    Py_RETURN_NONE;
}

static PyObject *
Epoll_wake(PyObject *object, PyObject *Py_UNUSED(ignored))
{
    if (eventfd_write(((Epoll *)object)->wake_fd, 1) < 0) {
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    Py_RETURN_NONE;
}

static void
release(Epoll *self)
{
    if (self->epoll_fd >= 0) {
        close(self->epoll_fd);
    }
    if (self->wake_fd >= 0) {
        close(self->wake_fd);
    }
    self->epoll_fd = self->wake_fd = -1;
    while (self->capacity) {
        self->capacity--;
        Py_CLEAR(self->registrations[self->capacity].sock);
    }
    PyMem_Free(self->registrations);
    self->registrations = NULL;
    free(self->arena);
    self->arena = NULL;
}

static PyObject *
Epoll_close(PyObject *object, PyObject *Py_UNUSED(ignored))
{
    release((Epoll *)object);
    Py_RETURN_NONE;
}

static PyObject *
Epoll_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    Py_ssize_t read_limit, arena_size;
    if (!PyArg_ParseTuple(args, "nn", &read_limit, &arena_size)) {
        return NULL;
    }
    if (read_limit < 1 || arena_size < MAX_EVENTS * LINE) { /* A read of 0 would look like EOF. */
        PyErr_SetString(PyExc_ValueError, "the read limits leave a socket no room");
        return NULL;
    }
    Epoll *self = (Epoll *)type->tp_alloc(type, 0);
    if (self == NULL) {
        return NULL;
    }
    self->epoll_fd = self->wake_fd = -1;
    self->read_limit = read_limit;
    self->arena_size = arena_size;
    self->arena = aligned_alloc(LINE, (size_t)WHOLE_LINES(arena_size));
    self->fileno_name = PyUnicode_InternFromString("fileno");
    if (self->arena == NULL || self->fileno_name == NULL) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    /* Edge-triggered, so each write is one event and the counter need never be read. Its
     * tag has no interest, which keeps it out of the results. */
    struct epoll_event bell = {.events = EPOLLIN | EPOLLET, .data.u64 = TAG(-1, 0, 0)};
    if ((self->epoll_fd = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        (self->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0 ||
        epoll_ctl(self->epoll_fd, EPOLL_CTL_ADD, self->wake_fd, &bell) < 0) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void
Epoll_dealloc(PyObject *object)
{
    PyTypeObject *type = Py_TYPE(object);
    release((Epoll *)object);
    Py_XDECREF(((Epoll *)object)->fileno_name);
    type->tp_free(object);
    Py_DECREF(type);
}

static PyObject *
Epoll_name(PyObject *Py_UNUSED(object), void *Py_UNUSED(closure))
{
    return PyUnicode_FromString("epoll");
}

static PyMethodDef methods[] = {
    {"watch", Epoll_watch, METH_VARARGS, NULL},
    {"send", (PyCFunction)(void (*)(void))Epoll_send, METH_FASTCALL, NULL},
    {"exchange", (PyCFunction)(void (*)(void))Epoll_exchange, METH_FASTCALL, NULL},
    {"wake", Epoll_wake, METH_NOARGS, NULL},
    {"close", Epoll_close, METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef properties[] = {{"name", Epoll_name, NULL, NULL, NULL}, {0}};
static PyMemberDef members[] = {
    {"waited", T_DOUBLE, offsetof(Epoll, waited), READONLY, NULL},
    {"interrupted", T_BOOL, offsetof(Epoll, interrupted), READONLY, NULL},
    {0},
};

static PyType_Slot type_slots[] = {
    {Py_tp_new, Epoll_new},
    {Py_tp_dealloc, Epoll_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {Py_tp_members, members},
    {0},
};

static PyType_Spec type_spec = {
    .name = "loopgroup._selectors._epoll.Epoll",
    .basicsize = sizeof(Epoll),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
    .slots = type_slots,
};

static int
add_type(PyObject *module)
{
    PyObject *type = PyType_FromSpec(&type_spec);
    int status = PyModule_AddObjectRef(module, "Epoll", type);
    Py_XDECREF(type);
    return status;
}

static PyModuleDef_Slot module_slots[] = {
    {Py_mod_exec, add_type},
#ifdef Py_mod_gil
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0},
};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_epoll", .m_slots = module_slots};

PyMODINIT_FUNC
PyInit__epoll(void)
{
    return PyModuleDef_Init(&module);
}
