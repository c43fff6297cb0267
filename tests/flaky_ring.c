/* Preloaded into a test's subprocess, it refuses io_uring in the way that RING_FAULT names. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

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
    if ((number == SYS_io_uring_setup && is_chosen("setup")) ||
        (number == SYS_io_uring_enter && is_chosen("enter"))) {
        errno = EPERM;
        return -1;
    }
    if (number == SYS_io_uring_enter && is_chosen("half")) a[1] /= 2;
    long (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall");
    return real(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}
