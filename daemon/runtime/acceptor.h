/* Accepts the connections of a listening socket, on the loop. */
#pragma once

#include <stdbool.h>
#include <uv.h>

struct acceptor {
    uv_poll_t poll;
    int socket;
    void (*accepted)(struct acceptor *acceptor, int socket); /* takes the socket */
    bool paused;
};

/* The socket is non-blocking, and stays the caller's. After a success, `poll` needs closing. */
int acceptor_start(struct acceptor *acceptor, uv_loop_t *loop, int socket,
                   void (*accepted)(struct acceptor *acceptor, int socket));

/* Tries again after a lack of descriptors. */
void acceptor_tick(struct acceptor *acceptor);
