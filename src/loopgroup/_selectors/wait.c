#define _GNU_SOURCE
#include "wait.h"
#include "kernel.h"

#include <errno.h>
#include <poll.h>
#include <unistd.h>

enum { MILLISECOND = 1000000, SECOND = 1000 * MILLISECOND };

/* Waking early would make the loop spin until its timer is due. */
static int64_t
round_up(double positive)
{
    int64_t whole = (int64_t)positive;
    return whole + (whole < positive);
}

/* A busy loop's events come within the whole milliseconds, so it still makes one call. */
static int
wait_in_two_parts(int epoll_fd, struct epoll_event *events, int most, int64_t nanoseconds)
{
    int count = epoll_wait(epoll_fd, events, most, (int)(nanoseconds / MILLISECOND));
    struct timespec rest = {.tv_nsec = nanoseconds % MILLISECOND};
    if (count != 0 || rest.tv_nsec == 0) {
        return count;
    }
    int ready = ppoll(&(struct pollfd){.fd = epoll_fd, .events = POLLIN}, 1, &rest, NULL);
    if (ready == 0 || (ready < 0 && errno == EINTR)) {
        return ready;
    }
    return epoll_wait(epoll_fd, events, most, ready < 0 ? 1 : 0);
}

int
wait_for_events(int epoll_fd, struct epoll_event *events, int most, double timeout,
                int *tries_pwait2)
{
    if (timeout <= 0) {
        return epoll_wait(epoll_fd, events, most, timeout < 0 ? -1 : 0);
    }
    int64_t nanoseconds = round_up(timeout * SECOND);
    if (*tries_pwait2) {
        KernelTimespec span = {nanoseconds / SECOND, nanoseconds % SECOND};
        long count = syscall(SYS_epoll_pwait2, epoll_fd, events, most, &span, NULL, (size_t)0);
        if (count >= 0 || errno == EINTR) {
            return (int)count;
        }
        *tries_pwait2 = 0; /* If the fault lies elsewhere, the older call will report it. */
    }
    return wait_in_two_parts(epoll_fd, events, most, nanoseconds);
}
