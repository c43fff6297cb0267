/* A turn's sends and receives, by whichever way is cheaper. None of this needs the GIL. */
#include <errno.h>

#include "ring.h"

/* Reads land on cache-line boundaries: on AMD processors the kernel's copy can be several
 * times slower to an address that is a few bytes past one, as malloc's are. */
enum { LINE = 64 };
#define WHOLE_LINES(size) (((size) + LINE - 1) / LINE * LINE)

typedef struct {
    Ring *ring;  /* Or NULL. */
    char *arena; /* Where reads land: bytes objects cannot be made without the GIL. */
    size_t arena_size;
    size_t read_limit;
    size_t largest_read; /* Of the last turn that read. */
} Caller;

static inline int
is_try_again(const Call *call)
{
    return call->result == -EAGAIN || call->result == -EINTR;
}

void send_all(Caller *caller, Call *calls, size_t count);

/* Up to RING_SIZE calls, each with only its descriptor. Their buffers are set to the arena. */
void receive_all(Caller *caller, Call *calls, size_t count);
