#include "calls.h"

#include <sys/param.h>

/* Entering the ring costs more than it saves on fewer calls than this. */
enum { FEWEST_FOR_RING = 16 };

void
send_all(Caller *caller, Call *calls, size_t count)
{
    size_t done = 0;
    for (size_t made = 1; caller->ring && made && count - done >= FEWEST_FOR_RING; done += made) {
        made = ring_run(caller->ring, SEND_CALL, calls + done, count - done);
    }
    for (Call *call = calls + done; call < calls + count; call++) {
        int flags = MSG_DONTWAIT | MSG_NOSIGNAL;
        ssize_t sent = call->message ? sendmsg(call->fd, call->message, flags)
                                     : send(call->fd, call->buffer, call->size, flags);
        call->result = sent >= 0 ? sent : -errno;
    }
}

/* The ring needs every buffer in advance, so what one socket leaves cannot go to the next.
 * That suits small messages, which are also the only ones that it makes cheaper. */
static size_t
receive_by_ring(Caller *caller, Call *calls, size_t count)
{
    /* Halving keeps the places where reads begin few, and so most of the arena untouched. */
    size_t share = caller->read_limit;
    while (share * count > caller->arena_size) {
        share /= 2;
    }
    if (caller->largest_read >= share) {
        return 0;
    }
    for (size_t i = 0; i < count; i++) {
        calls[i].buffer = caller->arena + i * share;
        calls[i].size = share;
    }
    return ring_run(caller->ring, RECEIVE_CALL, calls, count);
}

void
receive_all(Caller *caller, Call *calls, size_t count)
{
    int uses_ring = caller->ring && count >= FEWEST_FOR_RING;
    size_t done = uses_ring ? receive_by_ring(caller, calls, count) : 0;
    size_t used = done ? done * calls[0].size : 0;
    for (; done < count; done++) {
        Call *call = &calls[done];
        /* Equal shares of what is left, so the last socket is never crowded out. */
        size_t share = (caller->arena_size - used) / (count - done) / LINE * LINE;
        call->buffer = caller->arena + used;
        call->size = MIN(share, caller->read_limit);
        ssize_t got = recv(call->fd, call->buffer, call->size, MSG_DONTWAIT);
        call->result = got >= 0 ? got : -errno;
        used += WHOLE_LINES((size_t)MAX(got, 0));
    }
    if (count) {
        caller->largest_read = 0;
    }
    for (size_t i = 0; i < count; i++) {
        caller->largest_read = MAX(caller->largest_read, (size_t)MAX(calls[i].result, 0));
    }
}
