/* A closed-loop echo client for 127.0.0.1 that checks every byte and answers as common.answer().
 *
 * usage: load PORT SERVER_PID CONNECTIONS SIZE IDLE plain|tls|reconnect|udp
 *
 * IDLE more connections each echo one byte first, and then stay silent.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <time.h>
#include <unistd.h>
#ifdef WITH_TLS
#include <openssl/ssl.h>
#endif

enum { MAX_SAMPLES = 1 << 22, VARIANTS = 251 };

typedef struct {
    int fd;
    void *tls;
    const char *message;
    long received;
    double sent_at;
} Peer;

static int port, use_tls, use_udp, reconnects, epoll_fd;
static long size;
static char *pattern, *reply;
static float samples[MAX_SAMPLES];

static void fail(const char *what) {
    fprintf(stderr, "load: %s (%s)\n", what, strerror(errno));
    exit(1);
}

static double seconds_on(clockid_t clock) {
    struct timespec now;
    if (clock_gettime(clock, &now) < 0) fail("cannot read a clock");
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static long resident_bytes(int pid) {
    char path[64];
    long pages;
    snprintf(path, sizeof path, "/proc/%d/statm", pid);
    FILE *file = fopen(path, "r");
    if (!file || fscanf(file, "%*d %ld", &pages) != 1) fail("cannot read the server's memory");
    fclose(file);
    return pages * sysconf(_SC_PAGESIZE);
}

static void dial(Peer *peer) {
    struct sockaddr_in server = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    int on = 1;
    peer->fd = socket(AF_INET, use_udp ? SOCK_DGRAM : SOCK_STREAM, 0);
    if (connect(peer->fd, (struct sockaddr *)&server, sizeof server) < 0) fail("cannot connect");
    if (!use_udp) setsockopt(peer->fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (!use_tls) return;
#ifdef WITH_TLS
    static SSL_CTX *context;
    if (!context) context = SSL_CTX_new(TLS_client_method());
    peer->tls = SSL_new(context);
    SSL_set_fd(peer->tls, peer->fd);
    SSL_clear_mode(peer->tls, SSL_MODE_AUTO_RETRY);
    if (SSL_connect(peer->tls) != 1) fail("the handshake failed");
#else
    fail("built without OpenSSL");
#endif
}

/* Each message differs from the last, so a stale or misrouted reply is caught. */
static void ask(Peer *peer) {
    static int variant;
    long sent;
    peer->message = pattern + variant++ % VARIANTS;
    peer->received = 0;
    peer->sent_at = seconds_on(CLOCK_MONOTONIC);
#ifdef WITH_TLS
    if (use_tls) sent = SSL_write(peer->tls, peer->message, size); else
#endif
    sent = send(peer->fd, peer->message, size, MSG_NOSIGNAL);
    if (sent != size) fail("a send fell short");
}

/* True once the whole reply is in. */
static int hear(Peer *peer) {
    long got;
#ifdef WITH_TLS
    if (use_tls) {
        got = SSL_read(peer->tls, reply, size + 1);
        if (got <= 0 && SSL_get_error(peer->tls, got) == SSL_ERROR_WANT_READ) return 0;
    } else
#endif
    got = recv(peer->fd, reply, size + 1, 0);
    if (got <= 0) fail("the server hung up");
    if (peer->received + got > size || memcmp(reply, peer->message + peer->received, got))
        fail("a reply was wrong");
    return (peer->received += got) == size;
}

static void enlist(Peer *peer) {
    struct epoll_event event = {EPOLLIN, {.ptr = peer}};
    dial(peer);
    epoll_ctl(epoll_fd, EPOLL_CTL_ADD, peer->fd, &event);
}

static int ascending(const void *a, const void *b) {
    return (*(float *)a > *(float *)b) - (*(float *)a < *(float *)b);
}

/* From the first message until the last reply, so that the server is idle afterwards. */
static long exchange_for(double duration, Peer *peers, int connections) {
    double end = seconds_on(CLOCK_MONOTONIC) + duration;
    long count = 0;
    for (int i = 0; i < connections; i++) ask(&peers[i]);
    for (int waiting = connections; waiting;) {
        struct epoll_event events[256];
        int ready = epoll_wait(epoll_fd, events, 256, 5000);
        if (ready <= 0) fail("the server stopped answering");
        for (int i = 0; i < ready; i++) {
            Peer *peer = events[i].data.ptr;
            if (!hear(peer)) continue;
            double now = seconds_on(CLOCK_MONOTONIC);
            samples[count++ % MAX_SAMPLES] = now - peer->sent_at;
            if (reconnects) { /* With a reset, or TIME_WAIT would use up the ports. */
                struct linger reset = {1, 0};
                setsockopt(peer->fd, SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
                close(peer->fd);
                enlist(peer);
            }
            if (now < end) ask(peer);
            else waiting--;
        }
    }
    return count;
}

int main(int argc, char **argv) {
    if (argc != 7) fail("wrong arguments");
    int pid = atoi(argv[2]), connections = atoi(argv[3]), idle = atoi(argv[5]);
    clockid_t server_cpu;
    port = atoi(argv[1]), size = atol(argv[4]);
    use_tls = !strcmp(argv[6], "tls"), use_udp = !strcmp(argv[6], "udp");
    reconnects = !strcmp(argv[6], "reconnect");
    if (clock_getcpuclockid(pid, &server_cpu)) fail("no such server process");
    alarm(1800);

    pattern = malloc(size + VARIANTS), reply = malloc(size + 1);
    for (long i = 0; i < size + VARIANTS; i++) pattern[i] = rand();
    epoll_fd = epoll_create1(0);
    Peer *peers = calloc(connections, sizeof *peers);
    for (int i = 0; i < connections; i++) {
        enlist(&peers[i]);
        for (ask(&peers[i]); !hear(&peers[i]);) continue;
    }
    long memory = resident_bytes(pid);
    long busy_size = size;
    size = 1; /* A handler's variable keeps its last message, which is not the connection's. */
    for (int i = 0; i < idle; i++) {
        Peer silent;
        dial(&silent);
        for (ask(&silent); !hear(&silent);) continue;
    }
    size = busy_size;
    memory = resident_bytes(pid) - memory;

    for (double duration; scanf("%lf", &duration) == 1; fflush(stdout)) {
        double began = seconds_on(CLOCK_MONOTONIC), cpu = seconds_on(server_cpu);
        long count = exchange_for(duration, peers, connections);
        double took = seconds_on(CLOCK_MONOTONIC) - began;
        cpu = seconds_on(server_cpu) - cpu;
        long kept = count < MAX_SAMPLES ? count : MAX_SAMPLES;
        qsort(samples, kept, sizeof *samples, ascending);
        printf("{\"rate\": %.0f, \"cpu_us\": %.3f, \"p50_us\": %.2f, \"p99_us\": %.2f, "
               "\"idle_bytes\": %ld}\n",
               count / took, cpu / count * 1e6, samples[kept / 2] * 1e6,
               samples[kept * 99 / 100] * 1e6, idle ? memory / idle : 0);
    }
}
