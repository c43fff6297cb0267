/* The native selector: a turn's sends, its wait and its reads, with the GIL released
 * once. It makes system calls and moves bytes; every decision is taken in Python.
 *
 * An Epoll belongs to one thread, except for wake(), which reads only wake_fd. The module
 * has no mutable state, so it needs no GIL.
 */
#include "accept.h" /* First, since it includes Python.h. */
#include "batch.h"
#include "datagrams.h"
#include "wait.h"
#include <structmember.h>

#include <errno.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum { READ = 1, WRITE = 2, RECEIVE = 4 }; /* As in contract.py. */
enum { STALE = -1 };                       /* So is this. */
enum { MAX_EVENTS = RING_SIZE, MIN_EVENTS = 4, CACHED_BYTES = 256 * 1024, SMALL_SEND = 16 * 1024 };

typedef struct {
    PyObject_HEAD
    int epoll_fd;
    int wake_fd;
    int tries_pwait2;
    int most_events; /* To ask of the next wait. */
    double waited;
    char interrupted;
    Caller caller;
    Registry registry;
    LastAddress last_local, last_remote; /* Of the connections accepted. */
    struct epoll_event events[MAX_EVENTS];
    Call reads[MAX_EVENTS]; /* One for each event that is_read(), in the same order. */
} Epoll;

/* ---- Without the GIL ---- */

static double
monotonic(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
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
is_read(const Epoll *self, const struct epoll_event *event)
{
    uint64_t tag = event->data.u64;
    return readiness(event) & READ && !is_stale(&self->registry, tag) &&
           is_received(&self->registry, tag);
}

/* While sockets bring much, take few at a time, so that their bytes are still in the CPU's
 * cache when they are used. None is passed over: epoll reports ready sockets in rotation. */
static void
size_next_batch(Epoll *self, int count, size_t reads)
{
    long bytes = 1;
    for (size_t i = 0; i < reads; i++) {
        bytes += Py_MAX(self->reads[i].result, 0);
    }
    long fitting = (long)count * CACHED_BYTES / bytes;
    self->most_events = (int)Py_MIN(Py_MAX(fitting, MIN_EVENTS), MAX_EVENTS);
}

static void
read_ready_sockets(Epoll *self, int count)
{
    size_t reads = 0;
    for (int i = 0; i < count; i++) {
        uint64_t tag = self->events[i].data.u64;
        if (is_read(self, &self->events[i])) { /* Reading -1 fails, as the closed socket would. */
            self->reads[reads++].fd = is_closed(&self->registry, tag) ? -1 : TAG_FD(tag);
        }
    }
    receive_all(&self->caller, self->reads, reads);
    if (count > 0) {
        size_next_batch(self, count, reads);
    }
}

/* ---- Between Python objects and the above ---- */

static PyObject *
list_events(Epoll *self, int count)
{
    PyObject *found = PyList_New(0);
    const Call *next = self->reads;
    for (int i = 0; found != NULL && i < count; i++) {
        uint64_t tag = self->events[i].data.u64;
        const Call *read = is_read(self, &self->events[i]) ? next++ : NULL;
        int mask = readiness(&self->events[i]) & (read != NULL ? WRITE : ~0);
        int failed = 0;
        if (is_stale(&self->registry, tag)) {
            tag = TAG(STALE, 0, 0);
            mask = READ;
        }
        if (read != NULL && !is_try_again(read)) {
            Py_ssize_t got = read->result;
            failed = append_new(found, PyLong_FromLong(TAG_FD(tag))) < 0 ||
                     append_new(found, got < 0 ? PyLong_FromSsize_t(got)
                                               : PyBytes_FromStringAndSize(read->buffer, got)) < 0;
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
    Epoll *self = (Epoll *)object;
    Batch batch;
    if (check_count(nargs, 1) < 0 || prepare_batch(&batch, args[0], &self->registry) < 0) {
        return NULL;
    }
    Py_BEGIN_ALLOW_THREADS
    send_batch(&batch, &self->caller);
    Py_END_ALLOW_THREADS
    return finish_batch(&batch, args[0]) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *
Epoll_send_one(PyObject *object, PyObject *const *args, Py_ssize_t nargs)
{
    Epoll *self = (Epoll *)object;
    Batch batch;
    if (check_count(nargs, 2) < 0 || prepare_one(&batch, args[0], args[1], &self->registry) < 0) {
        return NULL;
    }
    /* Getting the GIL back from a busy thread would take longer than a small send does. */
    PyThreadState *state = batch.only_payload.size > SMALL_SEND ? PyEval_SaveThread() : NULL;
    send_batch(&batch, &self->caller);
    if (state != NULL) {
        PyEval_RestoreThread(state);
    }
    return finish_one(&batch);
}

static PyObject *
Epoll_exchange(PyObject *object, PyObject *const *args, Py_ssize_t nargs)
{
    Epoll *self = (Epoll *)object;
    Batch batch;
    if (check_count(nargs, 2) < 0) {
        return NULL;
    }
    double timeout = args[1] == Py_None ? -1 : PyFloat_AsDouble(args[1]);
    if (PyErr_Occurred() || prepare_batch(&batch, args[0], &self->registry) < 0) {
        return NULL;
    }
    timeout = timeout < 86400 ? timeout : 86400; /* Keeps the conversions to integers in range. */

    int count, error;
    Py_BEGIN_ALLOW_THREADS
    if (!send_batch(&batch, &self->caller)) {
        timeout = 0;
    }
    double started = timeout == 0 ? 0 : monotonic();
    count = wait_for_events(self->epoll_fd, self->events, self->most_events, timeout,
                            &self->tries_pwait2);
    error = errno;
    self->interrupted = count < 0 && error == EINTR;
    self->waited = timeout == 0 ? 0 : monotonic() - started;
    read_ready_sockets(self, count);
    Py_END_ALLOW_THREADS

    /* Sends are reported even if the wait failed, or they would be made twice. */
    if (finish_batch(&batch, args[0]) < 0) {
        return NULL;
    }
    if (count < 0 && error != EINTR) {
        errno = error;
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    return list_events(self, count);
}

static PyObject *
Epoll_accept(PyObject *object, PyObject *number)
{
    Epoll *self = (Epoll *)object;
    int listener = (int)PyLong_AsLong(number);
    return PyErr_Occurred() ? NULL : accept_tcp(listener, &self->last_local, &self->last_remote);
}

static PyObject *
Epoll_receive_datagrams(PyObject *object, PyObject *args)
{
    Caller *caller = &((Epoll *)object)->caller;
    return receive_datagrams(args, caller->arena, caller->arena_size);
}

static int
as_int(PyObject *number, int *result)
{
    long value = PyLong_AsLong(number);
    if (value != (int)value) {
        PyErr_SetString(PyExc_OverflowError, "too large for a descriptor or an interest");
    }
    *result = (int)value;
    return PyErr_Occurred() ? -1 : 0;
}

static PyObject *
Epoll_watch(PyObject *object, PyObject *const *args, Py_ssize_t nargs)
{
    Epoll *self = (Epoll *)object;
    int fd, before, interest;
    if (check_count(nargs, 4) < 0 || as_int(args[0], &fd) < 0 || as_int(args[1], &before) < 0 ||
        as_int(args[2], &interest) < 0) {
        return NULL;
    }
    if ((before ^ interest) == RECEIVE) { /* A stream may pause and resume for each message. */
        note_received(&self->registry, fd, (interest & RECEIVE) != 0);
        Py_RETURN_NONE;
    }
    struct epoll_event event = {
        .events = (interest & READ ? EPOLLIN : 0) | (interest & WRITE ? EPOLLOUT : 0),
        .data.u64 = TAG(fd, interest & ~RECEIVE, ++self->registry.serial),
    };
    int operation = !before ? EPOLL_CTL_ADD : interest ? EPOLL_CTL_MOD : EPOLL_CTL_DEL;
    /* Removal fails only if the descriptor was closed. If it lives on, is_stale() will tell. */
    if (epoll_ctl(self->epoll_fd, operation, fd, &event) < 0 && interest) {
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    if (note_registration(&self->registry, event.data.u64, args[3]) < 0) {
        return NULL;
    }
    note_received(&self->registry, fd, (interest & RECEIVE) != 0);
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
    clear_registry(&self->registry);
    Py_CLEAR(self->last_local.tuple);
    Py_CLEAR(self->last_remote.tuple);
    ring_close(self->caller.ring);
    free(self->caller.arena);
    self->caller = (Caller){0};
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
    int tries_ring, tries_pwait2;
    if (!PyArg_ParseTuple(args, "nnpp", &read_limit, &arena_size, &tries_ring, &tries_pwait2)) {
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
    self->tries_pwait2 = tries_pwait2;
    self->most_events = MAX_EVENTS;
    self->caller.read_limit = (size_t)read_limit;
    self->caller.arena_size = (size_t)arena_size;
    self->caller.arena = aligned_alloc(LINE, (size_t)WHOLE_LINES(arena_size));
    if (self->caller.arena == NULL) {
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
    else if (tries_ring) {
        self->caller.ring = ring_open();
    }
    return (PyObject *)self;
}

static void
Epoll_dealloc(PyObject *object)
{
    PyTypeObject *type = Py_TYPE(object);
    release((Epoll *)object);
    type->tp_free(object);
    Py_DECREF(type);
}

static PyObject *
Epoll_name(PyObject *Py_UNUSED(object), void *Py_UNUSED(closure))
{
    return PyUnicode_FromString("epoll");
}

static PyMethodDef methods[] = {
    {"watch", (PyCFunction)(void (*)(void))Epoll_watch, METH_FASTCALL, NULL},
    {"send", (PyCFunction)(void (*)(void))Epoll_send, METH_FASTCALL, NULL},
    {"send_one", (PyCFunction)(void (*)(void))Epoll_send_one, METH_FASTCALL, NULL},
    {"accept", Epoll_accept, METH_O, NULL},
    {"exchange", (PyCFunction)(void (*)(void))Epoll_exchange, METH_FASTCALL, NULL},
    {"receive_datagrams", Epoll_receive_datagrams, METH_VARARGS, NULL},
    {"send_datagrams", send_datagrams, METH_VARARGS, NULL},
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
