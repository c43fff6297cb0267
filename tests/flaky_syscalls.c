/* Preloaded into a test's subprocess, it makes the native selector's calls misbehave. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

long faults; /* Only the one loop's thread gets past the checks below. */

static int fails(long call) {
    errno = call % 2 ? EINTR : EAGAIN;
    return call % 3 == 0 && ++faults;
}

/* Only the native selector passes MSG_DONTWAIT. */
ssize_t send(int fd, const void *data, size_t size, int flags) {
    static long calls;
    if (!(flags & MSG_DONTWAIT)) return REAL(send)(fd, data, size, flags);
    return fails(++calls) ? -1 : REAL(send)(fd, data, size > 999 ? 999 : size, flags);
}

ssize_t recv(int fd, void *data, size_t size, int flags) {
    static long calls;
    return flags & MSG_DONTWAIT && fails(++calls) ? -1 : REAL(recv)(fd, data, size, flags);
}

int epoll_wait(int fd, struct epoll_event *events, int most, int timeout) {
    static long calls;
    if (++calls % 5) return REAL(epoll_wait)(fd, events, most, timeout);
    errno = EINTR;
    return -1;
}
