#include "accept.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

PyObject *
accept_tcp(int listener, LastAddress *last_local, LastAddress *last_remote)
{
    Address local, remote;
    socklen_t local_size = sizeof local, remote_size = sizeof remote;
    int fd, on = 1, has_local = 0;
    Py_BEGIN_ALLOW_THREADS
    fd = accept4(listener, &remote.any, &remote_size, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0) {
        has_local = getsockname(fd, &local.any, &local_size) == 0;
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on); /* Only TCP has it. */
    }
    Py_END_ALLOW_THREADS
    if (fd < 0) {
        return errno == EAGAIN ? Py_NewRef(Py_None) : PyErr_SetFromErrno(PyExc_OSError);
    }
    PyObject *ours = has_local ? convert_address(last_local, &local) : Py_NewRef(Py_None);
    PyObject *theirs = ours ? convert_address(last_remote, &remote) : NULL;
    PyObject *accepted = Py_BuildValue("i(NN)", fd, ours, theirs);
    if (accepted == NULL) {
        close(fd);
    }
    return accepted;
}
