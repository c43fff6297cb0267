/* A wait for epoll's events, with a timeout finer than its milliseconds. It needs no GIL. */
#include <sys/epoll.h>

/* As epoll_wait(), with `timeout` in seconds. If the kernel refuses epoll_pwait2, this clears
 * `tries_pwait2`. */
int wait_for_events(int epoll_fd, struct epoll_event *events, int most, double timeout,
                    int *tries_pwait2);
