/* Many sends or receives for the price of one system call, through io_uring.
 *
 * No call waits, so each has ended when ring_run() returns: between turns the kernel holds no
 * buffer and no socket of ours. A Ring is used by one thread at a time, and needs no GIL.
 */
#include <stddef.h>
#include <sys/socket.h>

enum { RING_SIZE = 256 };

typedef enum { RECEIVE_CALL, SEND_CALL } CallKind;

typedef struct {
    int fd;
    void *buffer;
    size_t size;
    struct msghdr *message; /* A send's several buffers, in place of that one; or NULL. */
    ssize_t result;         /* A count, or a negated errno. */
} Call;

typedef struct Ring Ring;

/* NULL where the kernel, or a sandbox, refuses. */
Ring *ring_open(void);
void ring_close(Ring *ring);

/* Make up to RING_SIZE calls in order, and return how many were made. The rest were not begun. */
size_t ring_run(Ring *ring, CallKind kind, Call *calls, size_t count);
