/* Preloaded into a test's subprocess, it refuses a newer call in the way that RING_FAULT names. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

enum { IO_URING_SETUP = 425, IO_URING_ENTER = 426, EPOLL_PWAIT2 = 441 };

long faults; /* One thread at a time gets to these. */

static int is_chosen(const char *fault) {
    return !strcmp(getenv("RING_FAULT"), fault) && ++faults;
}

long syscall(long number, ...) {
    long a[6];
    va_list arguments;
    va_start(arguments, number);
    for (int i = 0; i < 6; i++) a[i] = va_arg(arguments, long);
    va_end(arguments);
    if ((number == IO_URING_SETUP && is_chosen("setup")) ||
        (number == IO_URING_ENTER && is_chosen("enter"))) {
        errno = EPERM;
        return -1;
    }
    if (number == EPOLL_PWAIT2 && is_chosen("wait")) {
        errno = ENOSYS;
        return -1;
    }
    if (number == IO_URING_ENTER && is_chosen("half")) a[1] /= 2;
    long (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall");
    return real(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}
