/* What each descriptor is registered for.
 *
 * epoll keeps a closed descriptor for as long as a duplicate lives, under a number that may by
 * now be someone else's. So an event counts only if its tag is the latest for that number, and
 * the number is read from only while its socket object still has it.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* An event's user data: a serial number for its registration, what epoll watches, its descriptor. */
#define TAG(fd, interest, serial) \
    ((uint64_t)(serial) << 35 | (uint64_t)(interest) << 32 | (uint32_t)(fd))
#define TAG_FD(tag) ((int)(uint32_t)(tag))
#define TAG_INTEREST(tag) ((int)((tag) >> 32) & 7)

typedef struct {
    struct Registration *by_fd;
    int capacity;
    uint32_t serial;
} Registry;

/* `sock` is the object to check before each read or send, or None. */
int note_registration(Registry *registry, uint64_t tag, PyObject *sock);
/* Whether the descriptor is read here. After a registration it is not. */
void note_received(Registry *registry, int fd, int is_received);
void clear_registry(Registry *registry);

/* Ask the socket every time. If it was closed behind our back it answers -1, while a
 * remembered number might by now be someone else's connection. */
int descriptor_of(const Registry *registry, PyObject *sock, int *fd);

/* These need no GIL. All but the first take only a tag that is not stale. */
int is_stale(const Registry *registry, uint64_t tag);
int is_received(const Registry *registry, uint64_t tag);
int is_closed(const Registry *registry, uint64_t tag);
