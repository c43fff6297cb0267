#include "ring.h"
#include "kernel.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct Ring {
    int fd;
    struct io_uring_params layout;
    char *queues; /* Both queues' counters, and the completions. */
    size_t queues_size;
    struct io_uring_sqe *requests;
};

#define REQUESTS_SIZE (RING_SIZE * sizeof(struct io_uring_sqe))
#define SHARED(ring, field) ((unsigned *)((ring)->queues + (ring)->layout.field))

static void *
map(Ring *ring, size_t size, off_t part)
{
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, ring->fd, part);
    return start == MAP_FAILED ? NULL : start;
}

Ring *
ring_open(void)
{
    Ring *ring = calloc(1, sizeof *ring);
    if (ring == NULL) {
        return NULL;
    }
    /* Kernels before 5.19 refuse these flags. Later ones have all that we rely on. */
    ring->layout.flags = IORING_SETUP_SUBMIT_ALL | IORING_SETUP_COOP_TASKRUN;
    ring->fd = (int)syscall(SYS_io_uring_setup, RING_SIZE, &ring->layout);
    if (ring->fd >= 0) {
        ring->queues_size = ring->layout.sq_off.array + RING_SIZE * sizeof(unsigned);
        ring->queues = map(ring, ring->queues_size, IORING_OFF_SQ_RING);
        ring->requests = map(ring, REQUESTS_SIZE, IORING_OFF_SQES);
    }
    if (ring->queues == NULL || ring->requests == NULL) {
        ring_close(ring);
        return NULL;
    }
    for (unsigned slot = 0; slot < RING_SIZE; slot++) {
        SHARED(ring, sq_off.array)[slot] = slot;
    }
    return ring;
}

void
ring_close(Ring *ring)
{
    if (ring == NULL) {
        return;
    }
    if (ring->queues != NULL) {
        munmap(ring->queues, ring->queues_size);
    }
    if (ring->requests != NULL) {
        munmap(ring->requests, REQUESTS_SIZE);
    }
    if (ring->fd >= 0) {
        close(ring->fd);
    }
    free(ring);
}

static long
enter(Ring *ring, size_t to_submit, size_t to_complete)
{
    unsigned flags = to_complete ? IORING_ENTER_GETEVENTS : 0;
    return syscall(SYS_io_uring_enter, ring->fd, to_submit, to_complete, flags, NULL, 0);
}

static struct io_uring_sqe
request_for(CallKind kind, const Call *call)
{
    struct io_uring_sqe request = {.fd = call->fd, .msg_flags = MSG_DONTWAIT};
    if (kind == SEND_CALL) {
        request.msg_flags |= MSG_NOSIGNAL;
    }
    if (kind == SEND_CALL && call->message != NULL) {
        request.opcode = IORING_OP_SENDMSG;
        request.addr = (size_t)call->message;
        request.len = 1;
    }
    else {
        request.opcode = kind == SEND_CALL ? IORING_OP_SEND : IORING_OP_RECV;
        request.addr = (size_t)call->buffer;
        request.len = call->size < INT_MAX ? (unsigned)call->size : INT_MAX;
    }
    return request;
}

static size_t
submit(Ring *ring, CallKind kind, Call *calls, size_t count)
{
    unsigned first = *SHARED(ring, sq_off.head);
    for (size_t i = 0; i < count; i++) {
        struct io_uring_sqe *request = &ring->requests[(first + i) % RING_SIZE];
        *request = request_for(kind, &calls[i]);
        request->user_data = i;
    }
    __atomic_store_n(SHARED(ring, sq_off.tail), first + (unsigned)count, __ATOMIC_RELEASE);
    enter(ring, count, 0);
    /* However that ended, the head says what the kernel took. The rest is withdrawn. */
    unsigned end = __atomic_load_n(SHARED(ring, sq_off.head), __ATOMIC_ACQUIRE);
    __atomic_store_n(SHARED(ring, sq_off.tail), end, __ATOMIC_RELEASE);
    return end - first;
}

size_t
ring_run(Ring *ring, CallKind kind, Call *calls, size_t count)
{
    size_t made = submit(ring, kind, calls, count < RING_SIZE ? count : RING_SIZE);
    struct io_uring_cqe *results = (struct io_uring_cqe *)SHARED(ring, cq_off.cqes);
    unsigned next = *SHARED(ring, cq_off.head);
    /* The kernel may put off reporting a call, as it does for one that failed. */
    while (__atomic_load_n(SHARED(ring, cq_off.tail), __ATOMIC_ACQUIRE) - next < made) {
        enter(ring, 0, made);
    }
    for (size_t i = 0; i < made; i++, next++) {
        struct io_uring_cqe *result = &results[next % ring->layout.cq_entries];
        calls[result->user_data].result = result->res;
    }
    __atomic_store_n(SHARED(ring, cq_off.head), next, __ATOMIC_RELEASE);
    return made;
}
