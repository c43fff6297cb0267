/* The least that ping_pong.py's work can cost with epoll. It answers as common.answer(). */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <time.h>

enum { CONNECTIONS = 64, SIZE = 1024 };
static _Alignas(64) char ball[SIZE], arrived[2 * SIZE];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Messages a second. */
static double play(int poller, double seconds) {
    double began = now();
    long hits = 0;
    for (struct epoll_event events[2 * CONNECTIONS]; now() < began + seconds;) {
        int ready = epoll_wait(poller, events, 2 * CONNECTIONS, 5000);
        for (int i = 0; i < ready; i++, hits++) {
            int fd = events[i].data.fd;
            if (recv(fd, arrived, sizeof arrived, 0) != SIZE || memcmp(arrived, ball, SIZE) ||
                send(fd, arrived, SIZE, 0) != SIZE)
                exit(1);
        }
    }
    return hits / (now() - began);
}

int main(void) {
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *name = (struct sockaddr *)&address;
    socklen_t length = sizeof address;
    int on = 1, listener = socket(AF_INET, SOCK_STREAM, 0), poller = epoll_create1(0);
    if (bind(listener, name, length) || listen(listener, 1) ||
        getsockname(listener, name, &length))
        return 2;
    for (int i = 0; i < SIZE; i++) ball[i] = rand();
    for (int pair = 0; pair < CONNECTIONS; pair++) {
        int ends[2] = {socket(AF_INET, SOCK_STREAM, 0)};
        if (connect(ends[0], name, length)) return 2;
        ends[1] = accept(listener, NULL, NULL);
        for (int *fd = ends; fd < ends + 2; fd++) {
            setsockopt(*fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
            epoll_ctl(poller, EPOLL_CTL_ADD, *fd, &(struct epoll_event){EPOLLIN, {.fd = *fd}});
        }
        send(ends[0], ball, SIZE, 0);
    }
    for (double seconds; scanf("%lf", &seconds) == 1; fflush(stdout))
        printf("{\"rate\": %.0f}\n", play(poller, seconds));
}
