/* Keeps a forked child, such as a data loader's worker, from holding the trainer's connection or a
 * staging buffer open. A fork handler closes the descriptors of every registered connection in the
 * child. Code that has a descriptor which the handler could not find blocks forks meanwhile. */
#pragma once

#include <sys/queue.h>

#include "client/lib/daemon_socket.h"

struct fork_state {
    struct daemon_socket *connection;
    bool in_child; /* this is a child's copy, which has no threads and no socket */
    TAILQ_ENTRY(fork_state) link;
};

/* Call forks_block() before taking a client's mutex, never after. */
void forks_block(void);
void forks_allow(void);

/* The caller has blocked forks. */
void forks_add(struct fork_state *state, struct daemon_socket *connection);
void forks_remove(struct fork_state *state);
