/* The part of Linux's interface that is newer than the headers that wheels are built with.
 *
 * The kernel never changes these numbers and layouts, and one that lacks a call answers ENOSYS.
 * So what is used depends on the kernel that runs us, and not on the machine that built us.
 */
#include <stdint.h>
#include <sys/syscall.h>

/* Calls added since Linux 5.1 have one number on all processors but Alpha and MIPS. */
#ifndef SYS_io_uring_setup
#define SYS_io_uring_setup 425
#define SYS_io_uring_enter 426
#endif
#ifndef SYS_epoll_pwait2
#define SYS_epoll_pwait2 441
#endif

typedef struct {
    int64_t seconds, nanoseconds; /* On 32-bit processors too. */
} KernelTimespec;

/* ---- io_uring, with the names of its manual. Fields that we leave at zero are `unused`. ---- */

enum { IORING_SETUP_SUBMIT_ALL = 1 << 7, IORING_SETUP_COOP_TASKRUN = 1 << 8 };
enum { IORING_ENTER_GETEVENTS = 1 };
enum { IORING_OFF_SQ_RING = 0, IORING_OFF_SQES = 0x10000000 };
enum { IORING_OP_SENDMSG = 9, IORING_OP_SEND = 26, IORING_OP_RECV = 27 };

struct io_uring_params {
    uint32_t sq_entries, cq_entries, flags, unused[7];
    struct {
        uint32_t head, tail, unused[4], array, unused_after[3];
    } sq_off;
    struct {
        uint32_t head, tail, unused[3], cqes, unused_after[4];
    } cq_off;
};

struct io_uring_sqe {
    uint8_t opcode, unused[3];
    int32_t fd;
    uint64_t unused_offset, addr;
    uint32_t len, msg_flags;
    uint64_t user_data, unused_after[3];
};

struct io_uring_cqe {
    uint64_t user_data;
    int32_t res;
    uint32_t unused;
};

_Static_assert(sizeof(struct io_uring_params) == 120, "the kernel's size");
_Static_assert(sizeof(struct io_uring_sqe) == 64, "the kernel's size");
_Static_assert(sizeof(struct io_uring_cqe) == 16, "the kernel's size");
